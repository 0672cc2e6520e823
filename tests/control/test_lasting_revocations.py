"""A job that reads as revoked does not run, whatever becomes of the workers and its message."""

import asyncio
import contextlib

import pytest

from aqworker import BrokerUnavailable, TaskRevoked
from aqworker.drivers.amqp import revocations as amqp_revocations
from tests.support.waiting import until, until_state

pytestmark = [pytest.mark.on("amqp"), pytest.mark.faults]


async def assert_revoked(*jobs):
    for job in jobs:
        with pytest.raises(TaskRevoked):
            await job.result(5)


@contextlib.asynccontextmanager
async def alarm(server):
    await asyncio.to_thread(server.ctl, "set_vm_memory_high_watermark", "0.000001")
    try:
        yield
    finally:
        await asyncio.to_thread(server.ctl, "set_vm_memory_high_watermark", "0.4")


async def test_without_a_store_a_revocation_outlasts_every_worker(app, note, ran):
    heard, unheard, spared = await app.enqueue_many(map(note.call, ["heard", "unheard", "spared"]))
    async with app.worker(queues=["other"]):
        await heard.revoke()
    await unheard.revoke()
    await assert_revoked(heard, unheard)
    async with app.worker():
        await spared.result(20)
    assert ran == ["spared"]


async def test_without_a_store_a_waiting_jobs_revocation_is_never_too_old_or_one_too_many(
    app, note, ran, make_backend
):
    app.conf.update(worker_revoke_expires=0.05, worker_revoke_max=2)
    *jobs, spared = await app.enqueue_many(map(note.call, "abcde"))
    for job in jobs:
        await job.revoke()
    await app.control.revoke(["x", "y", "z"])
    await assert_revoked(*jobs)
    kept = make_backend().store

    async def only_the_jobs_are_left():
        return len(await kept.revocations(100)) == len(jobs)

    await until(only_the_jobs_are_left)
    async with app.worker():
        await spared.result(20)
    assert ran == ["e"]


async def test_workers_that_start_together_read_revocations_in_an_alarm_under_a_delivery_limit(
    app, note, ran, conf, rabbit_server, make_backend
):
    policy = (conf["namespace"], f"^{conf['namespace']}", '{"delivery-limit": 1}')
    await asyncio.to_thread(rabbit_server.ctl, "set_policy", *policy)
    app.conf.task_ignore_result = True
    *jobs, _ = await app.enqueue_many(map(note.call, "abcd"))
    for job in jobs:
        await job.revoke()

    async def read_by_six():
        readers = [make_backend().store for _ in range(6)]
        found = await asyncio.gather(*(each.revocations(10) for each in readers))
        assert list(map(len, found)) == [3] * 6

    async with alarm(rabbit_server):
        await read_by_six()
        async with app.worker():
            await until(lambda: "d" in ran)
    await read_by_six()
    assert ran == ["d"]


async def test_a_worker_that_was_cut_off_reads_revocations_before_it_runs_more(
    proxy, app, note, ran, make_app, rabbit_server
):
    direct = make_app(broker_url=rabbit_server.url)
    async with app.worker():
        proxy.go_down()
        revoked, spared = [await direct.send(note.name, [name]) for name in ("revoked", "spared")]
        await revoked.revoke()
        proxy.come_up()
        await spared.result(20)
    assert ran == ["spared"]


async def test_rabbitmq_keeps_a_bounded_number_of_revocations_and_drops_none_for_room(
    make_backend, monkeypatch
):
    monkeypatch.setattr(amqp_revocations, "_MAX_PAGES", 3)
    monkeypatch.setattr(amqp_revocations, "_PAGE_BYTES", 100)
    kept, accepted = make_backend().store, []
    with pytest.raises(BrokerUnavailable, match="as many revocations"):  # noqa: PT012
        for key in map(str, range(100)):
            await kept.revoke({key: 600})
            accepted.append(key)
    assert len(accepted) > 10
    assert set(await kept.revocations(100)) == set(accepted)

    await kept.let_lapse(accepted[1:], 0)
    await kept.revoke({"new": 600})
    assert await kept.revoked_among([*accepted, "new"]) == {"0", "new"}


@pytest.mark.on("redis", "amqp", "amqp+store", also=["postgres"])
async def test_a_job_whose_worker_has_vanished_can_be_revoked(sample, start_worker, log, gate):
    worker = await start_worker("-c", 1, worker_lease=0.8, task_acks_late=False)
    job = await sample.hold.enqueue(log, gate)
    await until_state(job, "STARTED")
    worker.kill()
    await job.revoke()
    await assert_revoked(job)


@pytest.mark.on("sqlite", "redis", also=["postgres"])
async def test_a_revocation_lasts_as_long_as_its_jobs_record_and_delay_but_no_longer(
    app, note, make_backend
):
    store, day = make_backend().store, 86_400
    soon, far = await note.enqueue("soon"), await note.options(countdown="90d").enqueue("far")
    await app.control.revoke([soon.id, far.id])

    async def days_left(job):
        kept = (await store.revocations(10))[f"job::{job.id}"]
        assert kept < 365 * day
        return kept / day, await store.time_left(job.id) / day

    assert await days_left(soon) == pytest.approx((30, 30), abs=0.01)
    assert await days_left(far) == pytest.approx((120, 120), abs=0.01)
    async with app.worker():
        await (await note.enqueue("next")).result(20)
    assert await days_left(soon) == pytest.approx((3 / 24, 1), abs=0.01)


async def test_without_a_store_a_revocation_lapses_once_its_task_has_been_met(
    app, note, make_backend
):
    await (await note.enqueue("revoked")).revoke()
    async with app.worker():
        await (await note.enqueue("next")).result(20)
    (left,) = (await make_backend().store.revocations(10)).values()
    assert left <= app.conf.worker_revoke_expires
