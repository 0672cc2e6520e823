"""What every broker and store must do for an operator who looks at a queue."""

from collections import Counter

import pytest

from aqworker import InvalidArgument
from aqworker.client.scans import delayed_tasks, due_tasks
from aqworker.drivers import scans
from aqworker.drivers.broker import RELEASE, Lane, Outgoing
from aqworker.drivers.scans import ScanPosition
from aqworker.drivers.waitlists import LimitTerms, TakeRequest, Waiter
from tests.support.drivers import LANE, bodies, consuming, numbered, publish, scanned, take
from tests.support.waiting import until

pytestmark = [pytest.mark.on("sqlite", "redis", "postgres"), pytest.mark.slow]

LANES = [LANE, Lane(LANE.queue, "pool"), Lane("größe {1}", "inline")]


@pytest.fixture
async def backend(make_backend, monkeypatch):
    monkeypatch.setattr(scans, "SCAN_PAGE", 7)
    return make_backend()


def keyed(body, lane=LANE, **where):
    return Waiter(body.decode(), 0, lane, "task", body, **where)


@pytest.mark.parametrize(("tasks", "delay"), [(due_tasks, 0), (delayed_tasks, 600)])
async def test_a_scan_goes_on_from_any_position_and_changes_nothing(backend, tasks, delay):
    sent = numbered(90)
    batch = [Outgoing(LANES[n % 3], body, delay) for n, body in enumerate(sent[:60])]
    await backend.broker.publish_all([*batch, Outgoing(LANE, b"other kind", 600 - delay)])
    waiters = [keyed(body, LANES[n % 3], delay=delay) for n, body in enumerate(sent[60:])]
    await backend.store.waitlists.put([*waiters, keyed(b"other kind", delay=600 - delay)])

    listed = await scanned(tasks(backend, LANES))
    assert sorted(bodies(listed)) == sorted(sent)
    positions = [each.position for each in listed]
    assert positions == sorted(set(positions), reverse=not delay)
    for at in (0, 1, 17, 29, 30, 59, 60, 88, 89):
        rest = await scanned(tasks(backend, LANES, ScanPosition.parse(str(positions[at]))))
        assert rest == listed[at + 1 :]


async def test_a_scan_says_where_each_task_stands(backend):
    broker, lists = backend.broker, backend.store.waitlists
    await publish(broker, b"held", b"ready")
    await publish(broker, b"fell due", lane=LANES[1], delay=0.01)
    await lists.take_lease(lambda: None)
    await lists.put([keyed(b"first", sequence="s"), keyed(b"second", sequence="s")])
    await lists.take(TakeRequest([LANE.queue], LANE.track, {}, 1, 999, 1))
    await lists.put([keyed(b"timed", delay=0.01), keyed(b"later", sequence="s", delay=600)])

    async def standings():
        found = {each.body: each.standing for each in await scanned(due_tasks(backend, LANES))}
        return len(found) == 6 and found

    async with consuming(broker, window=1) as consumer:
        await take(consumer, 1)
        assert await until(standings) == {
            **dict.fromkeys([b"held", b"first"], "held"),
            **dict.fromkeys([b"ready", b"fell due", b"timed"], "ready"),
            b"second": "behind",
        }
    (later,) = await scanned(delayed_tasks(backend, LANES))
    assert (later.body, later.standing) == (b"later", "delayed")


async def test_the_heads_of_the_lanes_leave_out_what_a_worker_holds(backend):
    broker, tracks = backend.broker, ["inline", "pool"]
    await publish(broker, b"first", b"second", b"third")
    await publish(broker, b"soon", b"late", delay=600, lane=LANES[1])
    async with consuming(broker, window=1) as consumer:
        (first,) = await take(consumer, 1)
        assert set(await broker.heads(LANE.queue, tracks)) == {b"second", b"soon"}
        await consumer.settle([(first, RELEASE)])
        assert set(await broker.heads(LANE.queue, tracks)) == {b"first", b"soon"}


async def test_the_store_says_what_holds_jobs_up_and_under_which_keys(backend):
    lists, terms = backend.store.waitlists, {"task": LimitTerms("limit", 1, 0)}
    await lists.take_lease(lambda: None)
    await lists.put([keyed(body, limit_key="k", fair_key="f") for body in numbered(4)])
    await lists.put([keyed(b"a", sequence="s"), keyed(b"b", sequence="s")])
    await lists.put([keyed(b"c", sequence="s", delay=600), keyed(b"d", lane=LANES[2])])
    assert (await lists.holdups(LANE.queue))[:3] == (0, 1, 0)
    taken = (await lists.take(TakeRequest([LANE.queue], LANE.track, terms, 9, 999, 1))).taken
    await lists.put([keyed(b"e", limit_key="k"), keyed(b"timed", delay=0.01)])

    async def fell_due():
        return (holdups := await lists.holdups(LANE.queue)).fell_due and holdups

    *counts, age = await until(fell_due)
    assert (counts, age >= 0.01) == ([1, 1, 4], True)
    sample = await lists.sample(LANE.queue, 1)
    assert Counter(job[2:] for job in sample) == {
        ("held", "task", "k", "f", ""): 1,
        ("ready", "task", "k", "f", ""): 3,
        ("ready", "task", "k", "", ""): 1,
        ("ready", "task", "", "", ""): 1,
        **{(each, "task", "", "", "s"): 1 for each in ("held", "behind", "delayed")},
    }
    read = [await lists.read_sampled(LANE.queue, job) for job in sample if job.sequence]
    assert sorted(bodies(read)) == [b"a", b"b", b"c"]

    while await lists.purge(LANE.queue):
        pass
    assert (len(taken), await lists.holdups(LANE.queue)) == (2, (0, 0, 0, 0))


async def test_a_position_that_no_page_gave_is_refused(backend):
    for text in ["", "1_2", "nan_0_0", "1e99_0_0", "1_-1_0", "1_" + "f" * 25 + "_0"]:
        with pytest.raises(InvalidArgument, match="not a position"):
            ScanPosition.parse(text)
