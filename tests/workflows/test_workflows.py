import asyncio

import pytest

from aqworker import (
    App,
    ImproperlyConfigured,
    InvalidArgument,
    Progress,
    TaskFailed,
    TaskRevoked,
    group,
)
from aqworker.drivers.broker import ACK, Lane
from tests.support.drivers import Ear, consuming, publish, take
from tests.support.marks import ANY_STORE, BOTH_STORES, EVERY_STORE, EVERYWHERE
from tests.support.processes import CLUSTER
from tests.support.waiting import lines, until, until_letters, until_stats
from tests.support.workflow_steps import Steps

pytestmark = [EVERY_STORE, pytest.mark.slow]


@pytest.fixture
def steps(app):
    return Steps(app)


@EVERYWHERE
async def test_a_chain_and_a_fan_out_cross_queues_and_both_kinds_of_task(cluster, start_worker):
    await start_worker("-c", 1, app=CLUSTER)
    chain = (
        cluster.number.call(1).then(cluster.box, plus=10).then(cluster.unbox.options(countdown=0.1))
    )
    assert await (await chain.then(cluster.box, 100).enqueue()).result(20) == cluster.Box(111)

    members = [
        cluster.box.call(1),
        chain.then(cluster.box),
        group(cluster.box.call(n) for n in (2, 3)),
    ]
    job = await group(members).enqueue()
    assert await job.result(20) == [
        cluster.Box(1),
        cluster.Box(11),
        [cluster.Box(2), cluster.Box(3)],
    ]
    assert await job.progress() == Progress(4, 4)


@ANY_STORE
async def test_tasks_carry_their_root_and_parent(cluster, start_worker):
    await start_worker("-c", 1, app=CLUSTER)
    job = await cluster.lineage.call().then(cluster.lineage).then(cluster.lineage).enqueue()
    (first, *_), (second, *_), _ = seen = await job.result(20)
    assert seen == [(first, None, first), (second, first, first), (job.id, second, first)]

    parent = await cluster.spawn.enqueue()
    child = await parent.result(20)
    assert await cluster.lineage.job(child).result(20) == [(child, parent.id, parent.id)]


async def test_fan_ins_nest_and_keep_their_order_whatever_their_size(app, steps):
    same = steps.same
    reverse = group(same.options(countdown=(3 - n) / 10).call(n) for n in range(3))
    nested = group(
        reverse.then(same), group(), same.call("a").then(same), group(group(), same.call(b"b"))
    )
    shapes = [
        (group([]), []),
        (group(group(), group()), [[], []]),
        (group([same.call(1)]), [1]),
        (group(nested, nested.then(same)), [[[0, 1, 2], [], "a", [[], b"b"]]] * 2),
    ]
    async with app.worker():
        for work, expected in shapes:
            assert await (await work.then(same).enqueue()).result(20) == expected
    assert await (await group([]).enqueue()).result() == []


@pytest.mark.faults
async def test_ten_thousand_members_fan_in_while_a_worker_is_killed(
    cluster, start_worker, log, gate, tmp_path
):
    members = [cluster.number.call(n) for n in range(10_000)]
    members[5000] = cluster.gated.call(5000, log, gate)
    job = await group(members).then(cluster.collect, tmp_path / "callback").enqueue()
    doomed = await start_worker("-c", 1, "--coroutines", 100, app=CLUSTER, worker_lease=2)
    await until(lambda: lines(log), 60)
    doomed.kill()
    gate.touch()
    await start_worker("-c", 1, "--coroutines", 100, app=CLUSTER, worker_lease=2)
    assert await job.result(90) == list(range(10_000))
    assert (len(lines(log)), len(lines(tmp_path / "callback"))) == (2, 1)


async def test_steps_that_are_delivered_twice_advance_the_workflow_once(app, steps, make_backend):
    job = await group(map(steps.same.call, "ab")).then(steps.same).then(steps.held).enqueue()
    broker, lane = make_backend().broker, Lane("default", "inline")
    async with consuming(broker, [lane]) as thief:
        taken = await take(thief, 2)
        await thief.settle([(delivery, ACK) for delivery in taken])
    copies = [delivery.body for delivery in taken]

    steps.gate.set()
    for _ in range(2):  # the second worker remembers nothing
        async with app.worker():
            await publish(broker, *copies, *copies, lane=lane)
            assert await job.result(20) == ["a", "b"]
            await (await steps.same.enqueue("last")).result(20)
            await until_stats(app, ready=0, unacked=0)
    assert [each for each in steps.ran if each != "last"] == ["a", "b", ["a", "b"], ["a", "b"]]


@EVERYWHERE
async def test_a_failed_step_fails_its_chain_and_triggers_the_error_task(app, steps):
    chain = steps.same.call(1).then(steps.broken).on_error(steps.alert, "inner").then(steps.same)
    async with app.worker():
        job = await chain.on_error(steps.alert, label="outer").enqueue()
        with pytest.raises(TaskFailed, match="ValueError: attempt 2"):
            await job.result(20)
        await until(lambda: len(steps.alerts) == 2)
    (letter,) = await until_letters(app)
    alerts = dict(steps.alerts)
    assert (alerts["outer"].workflow_id, alerts["outer"].job_id) == (job.id, letter.id)
    assert "in broken" in alerts["inner"].traceback
    assert steps.ran == [1]


@BOTH_STORES
@pytest.mark.parametrize("cause", ["ValueError", "Expired", "Revoked", "UnknownTask"])
async def test_members_that_end_badly_fail_the_whole_once(app, steps, make_app, cause):
    bad = {
        "ValueError": steps.broken.call(),
        "Expired": steps.same.options(expires=0).call(0),
        "Revoked": steps.same.options(stamps={"doomed": 1}).call(0),
    }.get(cause)
    async with app.worker(task_unknown_grace=0):
        await app.control.revoke_by_stamped_headers({"doomed": 1}, timeout=20)
        bad = bad or app.task(asyncio.sleep, name="novelty").call(0)
        fan_in = group(steps.same.call(1), bad, bad, group(bad)).then(steps.same)
        job = await fan_in.on_error(steps.alert).enqueue()
        with pytest.raises(TaskFailed, match=cause):
            await job.result(20)
        await until(lambda: steps.alerts)
        await until_stats(app, ready=0, unacked=0, delayed=0)
    assert ([failure.type for _, failure in steps.alerts], steps.ran) == ([cause], [1])


@BOTH_STORES
async def test_a_result_too_large_to_pass_on_fails_the_whole(make_app):
    app = make_app(max_message_size=4000)
    same = Steps(app).same
    async with app.worker():
        job = await group([same.call("x" * 1500)] * 4).then(same).enqueue()
        with pytest.raises(TaskFailed, match="results is too large"):
            await job.result(20)


async def test_purging_steps_fails_their_workflow_once(app, steps):
    job = await group(map(steps.same.call, "ab")).then(steps.same).on_error(steps.alert).enqueue()
    assert (await job.status()).state == "PENDING"
    assert await app.queues.purge() == 2
    with pytest.raises(TaskFailed, match="Purged"):
        await job.result(20)
    async with app.worker():
        await until(lambda: steps.alerts)
        await until_stats(app, ready=0, unacked=0)
    assert [failure.type for _, failure in steps.alerts] == ["Purged"]


@EVERYWHERE
async def test_a_last_step_keeps_its_result_although_its_task_ignores_results(app, steps):
    @app.task(ignore_result=True)
    async def quiet(value):
        return value

    async with app.worker():
        assert await (await steps.same.call(1).then(quiet).enqueue()).result(20) == 1


@pytest.mark.faults
async def test_a_step_that_runs_at_most_once_fails_its_workflow_if_its_worker_is_killed(
    cluster, start_worker, log, gate
):
    doomed = await start_worker(
        app=CLUSTER, worker_lease=1, task_acks_late=False, broker_connection_timeout=1
    )
    job = await cluster.gated.call(1, log, gate).then(cluster.number).enqueue()
    await until(lambda: lines(log))
    doomed.kill()
    await start_worker(app=CLUSTER, worker_lease=1, task_acks_late=False)
    with pytest.raises(TaskFailed, match="WorkerLost"):
        await job.result(30)
    assert len(lines(log)) == 1


@pytest.mark.on("sqlite", "redis", also=["postgres"])
async def test_a_workflows_revocation_outlasts_its_first_member(make_app):
    app = make_app(worker_revoke_expires=0.1)
    steps = Steps(app)
    members = [steps.same.options(queue=queue).call(queue) for queue in ("default", "late")]
    job = await group(members).then(steps.same).enqueue()
    await job.revoke()
    async with app.worker():
        await until_stats(app, ready=0, unacked=0)
    await app.control.revoke("marker")
    store = app.backend().store

    async def marker_has_lapsed():
        return not any("marker" in key for key in await store.revocations(10))

    await until(marker_has_lapsed)
    async with app.worker(queues=["late"]):
        await until_stats(app, "late", ready=0, unacked=0)
    assert steps.ran == []


@EVERYWHERE
async def test_a_group_reports_progress_and_is_revoked_with_one_broadcast(app, steps, make_backend):
    async with app.worker(worker_coroutines=2):
        chains = [steps.held.call(n).then(steps.same) for n in range(6)]
        job = await group(steps.same.call("done"), *chains).enqueue()
        await until(lambda: len(steps.ran) == 3)
        await job.members[0].result(20)
        assert await job.progress() == Progress(1, 7)
        make_backend().broker.subscribe("control", ear := Ear())
        await until(lambda: ear.listening)

        await job.revoke(terminate=True)

        await app.control.broadcast("ping")
        await until(lambda: ear.heard and b'"ping"' in ear.heard[-1])
        assert sum(b'"revoke"' in body for body in ear.heard) == 1
        with pytest.raises(TaskRevoked):
            await job.result(20)
        await until_stats(app, ready=0, unacked=0)
        assert await job.progress() == Progress(7, 7)
    assert steps.ran == ["done", 0, 1]


async def test_revoking_a_workflows_job_stops_all_its_steps(app, steps):
    job = await group(map(steps.same.call, "abc")).then(steps.same).enqueue()
    await app.control.revoke(job.id)
    async with app.worker():
        await until_stats(app, ready=0, unacked=0)
    with pytest.raises(TaskRevoked):
        await job.result(20)
    assert steps.ran == []


@pytest.mark.on("amqp")
async def test_without_a_store_what_needs_one_raises_at_once(app, steps):
    members = group(steps.same.call(1))
    for work in (members.then(steps.same), members.on_error(steps.alert)):
        with pytest.raises(ImproperlyConfigured, match="needs a store"):
            await work.enqueue()
    await until_stats(app, ready=0, timeout=0)


@pytest.mark.on("sqlite")
async def test_a_badly_built_workflow_is_refused(app, steps):
    call = steps.same.call(1)

    def too_deep():
        work = call
        for _ in range(100):
            work = group(work)

    for build, cause in [
        (lambda: call.then(steps.same, 2), "too many positional arguments"),
        (lambda: call.then(steps.alert, label=5), "'label' must be str"),
        (lambda: call.then(len), "give the task itself"),
        (lambda: call.then(call, 2), "takes no further arguments"),
        (lambda: call.on_error(group(call)), "not a chain or a group"),
        (lambda: group(call, return_exceptions="no"), "must be True or False"),
        (lambda: group([steps.same]), "takes calls"),
        (lambda: call.then(App().task(asyncio.sleep)), "one app"),
        (lambda: call.on_error(steps.alert).on_error(steps.alert), "already has the error task"),
        (too_deep, "at most 50 deep"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            build()
    with pytest.raises(InvalidArgument, match="cannot have id or unique"):
        await call.then(steps.same.options(unique="a")).enqueue()


@BOTH_STORES
async def test_a_chain_shows_how_far_its_group_has_come(app):
    gates = [asyncio.Event() for _ in range(3)]

    @app.task
    async def member(number: int) -> int:
        await gates[number].wait()
        return number

    @app.task
    async def same(value: object) -> object:
        return value

    members = group(member.call(0), member.call(1).then(same), member.call(2))
    async with app.worker():
        job = await members.then(same).then(same).enqueue()
        watching = app.job(job.id).watch()
        assert (await anext(watching)).progress is None
        for done, gate in enumerate(gates[:2], start=1):
            gate.set()
            status = await anext(watching)
            assert (status.state, status.progress) == ("PENDING", Progress(done, 3))
        gates[2].set()
        assert [status.state async for status in watching][-1] == "SUCCESS"
