"""A deployment of the first release is killed in mid-work, and this release takes over."""

import asyncio
from decimal import Decimal

import pytest

from aqworker import JobState, TaskFailed, TaskRevoked
from tests.support.census import census
from tests.support.waiting import until, until_letters

pytestmark = [pytest.mark.libraries, pytest.mark.on("sqlite", "redis", "amqp", "amqp+store")]

STUCK = {"stuck_on": "old"}


async def leave_work_everywhere(old, kind, namespace):
    """Return the old sender, and the jobs' ids by label."""
    has_store = kind != "amqp"
    sender, worker = await asyncio.gather(
        old.sender(), old.worker("-B", "-S", "state", "-X", "new")
    )
    ids = {}

    async def send(label, *args, **kwargs):
        ids[label] = await sender.send(label, *args, **kwargs)

    await send("done")
    await send("failed", amount=-1)
    await send("unacked", **STUCK)
    await send("retrying", "retried", **STUCK)
    await send("retrying later", "retried", delay=3600)
    await send("in the state file", options={"queue": "new"})
    await sender.revoke_in("old@shop", ids["in the state file"])
    ids["chain"] = await sender.send_chain("chain", 8, **STUCK)
    ids["doomed"] = await sender.send_chain("doomed", -2, **STUCK)
    await old.starts("unacked", "retrying", "chain 2", "doomed 1")
    assert await sender.outcome("done") == "Decimal('4')"
    await until(lambda: is_equal(sender.state("retrying later"), "RETRY"))
    await until(lambda: is_equal(sender.dead_letters(), ["failed"]))

    if has_store:
        await send("has the permit", "limited", **STUCK)
        await old.starts("has the permit")
        await send("parked", "limited", **STUCK)
        ids["fan-in"] = await sender.send_fan_in(**STUCK)
        await old.starts("member 2")
        await send("unique", options={"queue": "new", "unique": "key"})
        await send("revoked", options={"queue": "new"})
        await sender.revoke("revoked")
        await until(sender.parked)
        await until(sender.last_tick)
        await until(lambda: sender.progress("fan-in"))
    await send("stamped", options={"queue": "new", "stamps": {"customer": 7}})
    await sender.control("revoke_by_stamped_headers", headers={"customer": 7})

    async def holds_only_stuck_jobs():
        if kind.startswith("amqp"):
            return (await census(namespace, "default"))["unacked"] == (6 if has_store else 4)
        return await sender.unacked() == 6

    await until(holds_only_stuck_jobs)
    worker.kill_with_descendants()
    await send("queued", options={"id": "order-7"})
    await send("for the pool", "in_pool")
    await send("urgent", options={"priority": 1})
    await send("untracked", "untracked")
    await send("delayed", options={"countdown": 3})
    await send("delayed long", options={"countdown": 3600})
    return sender, ids


async def is_equal(request, expected):
    return await request == expected


async def test_all_that_it_left_is_read_and_all_its_work_is_finished(kind, app, old, new):
    has_store = kind != "amqp"
    old_sender, ids = await leave_work_everywhere(old, kind, app.conf.namespace)
    last_tick, sender = await old_sender.last_tick(), await new.sender()

    (letter,) = await app.dead_letters.list()
    assert (letter.id, str(letter.failure)) == (ids["failed"], "ValueError: -1 is negative")
    assert letter.arguments() == ([Decimal(-1), "failed"], {})
    assert await sender.last_tick() == last_tick
    if has_store:
        assert await sender.send("again", options={"unique": "key"}) == ids["unique"]

    worker = await new.worker("-S", "state")
    plain = ["unacked", "retrying", "queued", "for the pool", "urgent", "delayed"]
    plain += ["has the permit", "parked", "unique"] * has_store
    expected = [*plain, "untracked", "chain 2", "chain 3", "doomed 1", "alert: -2 is negative"]
    expected += ["member 2", "total of 3"] * has_store
    await new.starts(*expected)
    await until_letters(app, 2)
    scheduled = (await sender.inspect("scheduled"))["new@shop"]
    waiting = {ids["retrying later"], ids["delayed long"]}
    assert waiting <= {each["request"]["id"] for each in scheduled}

    if has_store:
        results = dict.fromkeys(["done", *plain], Decimal(4))
        for label, result in (results | {"chain": Decimal(1), "fan-in": Decimal(3)}).items():
            assert repr(await app.job(ids[label]).result(20)) == repr(result), label
        for label in ("failed", "doomed"):
            with pytest.raises(TaskFailed, match="is negative"):
                await app.job(ids[label]).result(20)
        for label in ("revoked", "stamped", "in the state file"):
            with pytest.raises(TaskRevoked):
                await app.job(ids[label]).result(20)
        assert (await app.job(ids["retrying later"]).status()).state is JobState.RETRY
        assert await old_sender.outcome("fan-in") == "Decimal('3')"
        assert {ids["done"], ids["failed"]} <= {job.id for job in await app.jobs.list(limit=1000)}

    # It follows the revoked jobs in their lane.
    await sender.send("last", options={"queue": "new"})
    assert await app.dead_letters.replay(letter.id)
    await new.starts("last", "failed")
    worker.process.terminate()
    assert await worker.exit_status() == 0
    assert new.started() == sorted([*expected, "last", "failed"])
