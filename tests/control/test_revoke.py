import asyncio
import json
import signal

import pytest

from aqworker import Retry, TaskRevoked
from tests.support.marks import (
    ANY_STORE,
    EVERY_BROKER,
    EVERY_STORE,
    EVERYWHERE,
    WITH_AND_WITHOUT_STORE,
)
from tests.support.processes import is_gone
from tests.support.waiting import lines, results, until, until_state, until_stats


async def assert_revoked(*jobs):
    for job in jobs:
        with pytest.raises(TaskRevoked, match="called off"):
            await job.result(20)


@EVERYWHERE
async def test_a_waiting_job_never_starts_and_a_running_or_ended_one_is_left_alone(
    admin, sample, start_worker, log, gate
):
    await start_worker("-c", 1)
    done = await sample.add.enqueue(1, 2)
    await done.result(20)
    running, reserved, queued, spared = await sample.app.enqueue_many(
        [sample.hold.call(log, gate)] * 4
    )
    delayed = await sample.hold.options(countdown=600).enqueue(log, gate)
    await until(lambda: lines(log))

    await running.revoke()  # at once, before its start has been recorded in the usual way
    reply = await admin.tell("revoke", reserved.id)
    await admin.tell("revoke", [queued.id, done.id])
    await delayed.revoke()

    assert reply == {"ok": f"tasks {{'{reserved.id}'}} flagged as revoked"}
    await assert_revoked(reserved, delayed)
    gate.touch()
    assert await results([running, spared, done]) == [1, 1, 3]
    await assert_revoked(queued)
    assert [line.split()[0] for line in lines(log)] == [running.id, spared.id]
    assert {reserved.id, queued.id, delayed.id} <= set(await admin.ask("revoked"))
    await until_stats(sample.app, ready=0, unacked=0, dead=0)


@WITH_AND_WITHOUT_STORE
async def test_terminate_stops_a_coroutine_or_a_process_and_nothing_else(
    admin, sample, start_worker, log, gate, tmp_path
):
    await start_worker("-c", 2, "--coroutines", 3)
    spin = tmp_path / "spin"
    victims = [await sample.hold.enqueue(log, gate), await sample.spin_with_helper.enqueue(spin)]
    thread = await sample.app.send("hold_in_thread", [log, gate])
    others = [await sample.hold.enqueue(log, gate), await sample.hold_in_pool.enqueue(log, gate)]
    others.append(await sample.hold_in_pool.enqueue(log, gate))  # next in line for the same slot
    await until(lambda: len(lines(log)) == 4 and lines(spin))

    assert await admin.tell("terminate", victims[0].id) == {"ok": f"terminate: {victims[0].id}"}
    await victims[1].revoke(terminate=True)
    assert await admin.tell("revoke", "zz", terminate=True) == {"ok": "terminate: tasks unknown"}
    assert "a thread cannot be terminated" in (await admin.tell("terminate", thread.id))["error"]

    await assert_revoked(*victims)
    await until(lambda: all(is_gone(int(pid)) for pid in lines(spin)[0].split()))
    await until(lambda: len(lines(log)) == 5)
    await admin.tell("terminate", victims[1].id, signal="kill")
    gate.touch()
    assert await results([*others, thread]) == [1] * 4
    assert len(lines(log)) == 5


async def test_a_child_that_catches_the_signal_is_retired_and_one_that_ignores_it_is_killed(
    admin, sample, start_worker, tmp_path
):
    worker = await start_worker("-c", 2)
    children = worker.children()
    logs = [tmp_path / "obeys", tmp_path / "ignores"]
    jobs = [
        await sample.catch_signal.enqueue(each, signal.SIGUSR2.value, each is logs[0])
        for each in logs
    ]
    await until(lambda: all(map(lines, logs)))

    await admin.tell("terminate", [job.id for job in jobs], signal="usr2")

    await assert_revoked(*jobs)
    assert [lines(each)[1:] for each in logs] == [["caught"], ["caught"]]
    assert all(map(is_gone, children))
    assert await (await sample.pid.enqueue()).result(20) not in children


@EVERY_BROKER
async def test_a_revoked_job_is_not_retried(app):
    fail, tries = asyncio.Event(), []

    @app.task(retry=Retry(5, backoff=600))
    async def shaky(name: str) -> None:
        tries.append(name)
        await fail.wait()
        raise OSError

    async with app.worker():
        while_running, between_tries = await app.enqueue_many(map(shaky.call, "ab"))
        await until(lambda: len(tries) == 2)
        await while_running.revoke()
        fail.set()
        await until_state(between_tries, "RETRY")
        await between_tries.revoke()
        await assert_revoked(while_running, between_tries)


@WITH_AND_WITHOUT_STORE
async def test_stamps_revoke_matching_jobs_and_later_arrivals(
    admin, sample, start_worker, log, gate
):
    await start_worker("-c", 1, "--coroutines", 2)

    def stamped(**stamps):
        return sample.hold.options(stamps=stamps).enqueue(log, gate)

    running, spared = await stamped(batch=["x", "a"]), await stamped(batch="c", run="a")
    await until(lambda: len(lines(log)) == 2)
    reserved = await stamped(customer=7)
    await admin.until_reserved(1)

    reply = await admin.tell("revoke_by_stamped_headers", {"customer": "7"})
    assert reply == {"ok": "headers {'customer': '7'} flagged as revoked, but not terminated"}
    await admin.tell("revoke_by_stamped_headers", {"batch": ["a", "b"]}, terminate=True)

    await assert_revoked(running, reserved, await stamped(batch="b"))
    gate.touch()
    assert await spared.result(20) == 1
    assert len(lines(log)) == 2


@EVERY_STORE
async def test_with_a_store_a_revoke_holds_with_no_worker_up_however_long_the_job_waits(
    sample, start_worker, make_backend, log, gate
):
    sample.app.conf.worker_revoke_expires = 0.2
    gate.touch()
    jobs = await sample.app.enqueue_many([sample.hold.call(log, gate)] * 6)
    await sample.app.control.revoke([*(job.id for job in jobs[:5]), "never issued"])
    await assert_revoked(*jobs[:5])
    store = make_backend().store

    async def stored(count):
        return len(await store.revocations(100)) == count

    await until(lambda: stored(5))
    await start_worker("-c", 1, worker_revoke_expires=0.2, worker_revoke_max=2)

    assert await jobs[5].result(20) == 1
    await until_stats(sample.app, ready=0, unacked=0, dead=0)
    assert len(lines(log)) == 1
    await until(lambda: stored(0))


@ANY_STORE
async def test_the_id_of_a_revoked_job_can_be_used_again(admin, sample, start_worker):
    named = sample.add.options(id="report")
    await named.enqueue(1, 1)
    await admin.control.revoke("report")
    again = await named.enqueue(2, 2)
    await start_worker("-c", 1)
    assert await again.result(20) == 4
    await admin.tell("revoke", "report")
    assert await (await named.enqueue(3, 3)).result(20) == 6


@pytest.mark.on("redis", also=["postgres"])
async def test_a_worker_that_missed_the_broadcast_still_honours_it(
    proxy, make_app, sample, start_worker, log, gate
):
    await start_worker("-c", 1)
    direct = make_app(broker_url=proxy.upstream_url)
    running, reserved = await sample.app.enqueue_many([sample.hold.call(log, gate)] * 2)
    await until_stats(direct, unacked=2)
    proxy.go_down()
    await direct.control.revoke(reserved.id)
    proxy.come_up()
    await until_stats(direct, unacked=1)
    gate.touch()
    await direct.job(running.id).result(20)
    assert len(lines(log)) == 1


@pytest.mark.on("amqp")
async def test_a_revocation_for_one_worker_lasts_in_its_state_file(
    admin, sample, start_worker, tmp_path, caplog
):
    job = await sample.mail.enqueue()
    await admin.control.revoke(job.id, destination="w2@x.example")
    assert "no worker heard the revocation" in caplog.text

    keeping = ["-c", 1, "-n", "w2@x.example", "-S", "state/%n-%d.db"]
    worker = await start_worker(*keeping, "-Q", "default")
    await admin.tell("revoke", job.id, destination="w2@x.example")
    worker.kill()

    state = json.loads((tmp_path / "state/w2-example.db").read_text())
    assert (state["v"], list(state["revoked"])) == (1, [f"job:*:{job.id}"])
    await start_worker(*keeping)
    await assert_revoked(job)


@pytest.mark.on("amqp")
async def test_a_worker_forgets_revocations_that_are_old_or_too_many(admin, app, start_worker):
    await start_worker("-c", 1, worker_revoke_max=3)
    await admin.tell("revoke", list("abcde"))
    assert await admin.ask("revoked") == list("cde")
    app.conf.worker_revoke_expires = 0.1
    await admin.tell("revoke", list("xyz"))

    async def forgotten():
        return await admin.ask("revoked") == []

    await until(forgotten)


@ANY_STORE
async def test_a_revoke_that_is_refused_or_meant_for_nobody_has_no_effect(
    admin, sample, start_worker
):
    job = await sample.mail.enqueue()
    await start_worker("-c", 1, "-Q", "default")
    assert "error" in await admin.tell("broadcast", "revoke", {"task_id": job.id, "terminat": True})
    await admin.control.revoke(job.id, destination=[])
    await start_worker("-c", 1)
    assert await job.result(20) == "mail"


@pytest.mark.faults
@pytest.mark.on("redis", "amqp+store", also=["postgres"])
async def test_a_revoke_holds_for_a_job_whose_worker_was_killed(
    sample, start_worker, make_backend, log, gate
):
    sample.app.conf.worker_revoke_expires = 0.05
    doomed = await start_worker("-c", 1, worker_lease=0.8)
    job = await sample.hold.enqueue(log, gate)
    await until_state(job, "STARTED")
    doomed.kill()
    await job.revoke()
    await start_worker("-c", 1, worker_lease=0.8)
    await assert_revoked(job)
    assert len(lines(log)) == 1


@ANY_STORE
async def test_revoking_a_backlog_while_it_drains_leaves_no_lasting_revocation(
    admin, sample, start_worker, make_backend
):
    await start_worker("-c", 1, "--coroutines", 20)
    jobs = await sample.app.enqueue_many([sample.add.call(1, 2)] * 1500)
    await admin.tell("revoke", [job.id for job in jobs])
    store = make_backend().store

    async def all_will_lapse():
        return max((await store.revocations(2000)).values()) <= 10_801

    await until(all_will_lapse)
