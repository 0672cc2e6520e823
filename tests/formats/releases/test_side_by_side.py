"""Workers, senders and control clients of the first release and of this one share a broker."""

import asyncio
import itertools

import pytest

from tests.support.waiting import until

pytestmark = [pytest.mark.libraries, pytest.mark.on("sqlite", "redis", "amqp", "amqp+store")]

FOUR = "Decimal('4')"
NODES = {"old@shop", "new@shop"}
PLAIN_JOBS = {
    "coroutine": {},
    "pool": {"task": "in_pool"},
    "retried": {"task": "retried"},
    "delayed": {"options": {"countdown": 0.2}},
    "failing": {"amount": -1},
}


async def test_each_release_runs_and_controls_the_others_jobs(old, new):
    *senders, _, _ = await asyncio.gather(
        old.sender(), new.sender(), old.worker("-Q", "old"), new.worker("-Q", "new")
    )
    failed = []
    for (number, sender), release in itertools.product(enumerate(senders), [old, new]):
        labels = {f"{name} {number} for {release.name}": job for name, job in PLAIN_JOBS.items()}
        for label, job in labels.items():
            options = job.get("options", {}) | {"queue": release.name}
            await sender.send(label, **job | {"options": options})
        outcomes = [await sender.outcome(label) for label in labels]
        assert outcomes == [FOUR] * 4 + ["ValueError: -1 is negative"]
        assert {*labels} <= {*release.started()}
        failed.append([*labels][-1])

        stuck = f"stuck {number} for {release.name}"
        id = await sender.send(stuck, stuck_on=release.name, options={"queue": release.name})
        await release.starts(stuck)
        active = await sender.inspect("active")
        assert id in [job["id"] for job in active[f"{release.name}@shop"]]
        await sender.revoke(stuck, terminate=True)
        assert await sender.outcome(stuck) == "revoked"

    for sender in senders:
        for question in ("ping", "stats", "registered", "scheduled", "active_queues", "revoked"):
            assert (await sender.inspect(question)).keys() == NODES
        replies = await sender.control("rate_limit", task_name="halve", rate_limit="100/s")
        assert {node for reply in replies for node in reply if "ok" in reply[node]} == NODES

        async def lists_every_failure(sender=sender):
            return await sender.dead_letters() == sorted(failed)

        await until(lists_every_failure)
    assert len(old.started()) == len(new.started()) == 2 * (len(PLAIN_JOBS) + 1)


@pytest.mark.on("sqlite", "redis", "amqp")
@pytest.mark.parametrize("victim", ["old", "new"])
async def test_a_workers_job_moves_to_the_other_release_once_it_is_killed(kind, old, new, victim):
    killed, survivor = (old, new) if victim == "old" else (new, old)
    one_at_a_time = "--coroutines", 1, "--prefetch-multiplier", 1
    sender, worker = await asyncio.gather(killed.sender(), killed.worker(*one_at_a_time))
    await sender.send("held", stuck_on=victim)
    await killed.starts("held")
    await survivor.worker()

    shared = [f"shared {number:02}" for number in range(30)]
    for label in shared:
        await sender.send(label, "in_pool")
    assert [await sender.outcome(label) for label in shared] == [FOUR] * len(shared)
    await sender.send("later", options={"countdown": 1})
    await survivor.starts("later")
    assert sorted(old.started() + new.started()) == ["held", "later", *shared]

    worker.kill_with_descendants()
    if (kind, victim) == ("sqlite", "new"):  # only a new worker can tell that its lock is free
        await new.worker("-Q", "new")
    assert await sender.outcome("held", polling=False) == FOUR
    assert survivor.started().count("held") == 1
