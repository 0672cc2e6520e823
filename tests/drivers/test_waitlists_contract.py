"""What every store driver must do for keyed jobs."""

import asyncio
import contextlib
import itertools
import math
import random
import sqlite3
import time

import pytest
from msgspec.structs import replace

from aqworker import BrokerUnavailable
from aqworker.drivers.broker import PAGE, Lane
from aqworker.drivers.waitlists import (
    HORIZON,
    LONGEST_REST,
    PATIENCE,
    Change,
    Hold,
    LimitTerms,
    Settlement,
    Stored,
    TakeRequest,
    Waiter,
)
from tests.support.drivers import LANE, scanned
from tests.support.waiting import until

pytestmark = [pytest.mark.on("sqlite", "redis", "postgres"), pytest.mark.slow]

END, STEP_ASIDE, RELEASE, REPLACE = Change
QUEUE = LANE.queue
ELSEWHERE = Lane("elsewhere", LANE.track)
ONE_AT_A_TIME = {"task": LimitTerms("limit", 1, 0)}
SHARED = dict.fromkeys(["task", "other"], LimitTerms("limit", 1, 0))
SLOW = {"task": LimitTerms("limit", None, 100)}
MOMENT = 0.05


def waiter(job, turn=0, *, lane=LANE, task="task", body=None, **where):
    return Waiter(job, turn, lane, task, job.encode() if body is None else body, **where)


def debounced(job, delay=60, max_delay=math.inf):
    return waiter(job, sequence="burst", delay=delay, max_delay=max_delay)


def names(jobs):
    return [each.job for each in jobs]


class Process:
    """One process's use of the waitlists. It remembers the last hold that it had on each job."""

    def __init__(self, backend):
        self.backend = backend
        self.lists = backend.store.waitlists
        self.holds = {}
        self._numbers = itertools.count(1)

    async def put(self, *waiters, **where):
        return await self.lists.put(
            [waiter(each, **where) if isinstance(each, str) else each for each in waiters]
        )

    async def ask(self, most=100, terms=None, queues=(QUEUE,), track=LANE.track, max_bytes=2**30):
        number = next(self._numbers)
        reply = await self.lists.take(
            TakeRequest(queues, track, terms or {}, most, max_bytes, number)
        )
        self.holds |= {each.job: Hold(each.job, each.turn, number) for each in reply.taken}
        return reply

    async def take(self, *request, **more):
        return list((await self.ask(*request, **more)).taken)

    async def jobs(self, *request, **more):
        return names(await self.take(*request, **more))

    async def settle(self, change, *jobs, **more):
        return await self.lists.settle([Settlement(self.holds[j], change, **more) for j in jobs])

    async def count(self, queue=QUEUE):
        return await self.lists.count(queue)

    async def delayed(self, queue=QUEUE):
        listed = await scanned(self.lists.scan_delayed([queue]))
        return [(each.merged_into, each.body) for each in listed]

    async def delayed_names(self):
        return [merged_into or body.decode() for merged_into, body in await self.delayed()]

    async def purge(self, queue=QUEUE):
        purged = []
        while page := await self.lists.purge(queue):
            purged += page
        return purged

    async def vanish(self):
        """Lose the lease as a dead process does, but keep the connection."""
        await self.backend.broker._leases.close()


@pytest.fixture
def start(make_backend):
    async def start(on_lost=lambda: None, **settings):
        process = Process(make_backend(**settings))
        await process.lists.take_lease(on_lost)
        return process

    return start


@pytest.fixture
async def one(start):
    return await start(worker_lease=2)


@pytest.fixture
def stored_items(kind, conf, request):
    """Return a function that counts the rows, or the keys and their members, on the server."""

    def in_sqlite():
        with contextlib.closing(sqlite3.connect(conf["broker_url"][len("sqlite:///") :])) as db:
            tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
            return sum(db.execute(f"SELECT count(*) FROM {t}").fetchone()[0] for (t,) in tables)

    def in_postgres():
        call = request.getfixturevalue("postgres_server").call
        tables = call("SELECT tablename FROM pg_tables WHERE schemaname = 'aqworker'")
        stays = "coalesce((to_jsonb(t) ->> 'expires')::timestamptz > now() + '2 s', true)"
        counts = (call(f"SELECT count(*) FROM aqworker.{t} AS t WHERE {stays}") for (t,) in tables)
        return sum(count for ((count,),) in counts)

    def in_redis():
        client = request.getfixturevalue("raw_redis")
        sizes = {b"hash": client.hlen, b"zset": client.zcard, b"set": client.scard}
        sizes[b"list"] = client.llen
        keys = client.keys(f"{conf['namespace']}:*")
        return sum(sizes.get(client.type(key), client.exists)(key) for key in keys)

    return {"sqlite": in_sqlite, "postgres": in_postgres, "redis": in_redis}[kind]


# Putting, taking and ending


@pytest.mark.parametrize("text", ["plain", "späť {q} *:|\n\t'\"\\ %s,\0"], ids=["plain", "odd"])
async def test_a_job_is_taken_as_it_was_put_and_is_gone_once_it_has_ended(one, text):
    job, body = f"token:{text}", b"two\nlines \xff\x00" * 10_000
    first = waiter(job, 3, lane=Lane(text, "pool"), body=body, sequence="s", limit_key="k")
    assert await one.put(first) == [job]
    assert (await one.lists.queues(), await one.count(text)) == ({text}, (1, 0, 0))

    (taken,) = await one.take(1, ONE_AT_A_TIME, [text], "pool")
    assert (taken.job, taken.queue, taken.body, taken.turn) == (job, text, body, 3)
    assert (taken.merged, taken.crashes, taken.started, taken.start_in) == (False, 0, False, 0)
    assert (await one.lists.held(), await one.count(text)) == ([one.holds[job]], (0, 1, 0))
    assert await one.lists.queues() == {text}
    assert await one.lists.mark_started(one.holds[job])

    later = replace(first, turn=4, delay=60)
    assert await one.settle(REPLACE, job, successor=later) == [True]
    assert await one.delayed(text) == [("", body)]
    await one.lists.hurry([job])
    assert await one.jobs(1, ONE_AT_A_TIME, [text], "pool") == [job]
    assert await one.settle(END, job) == [True]
    assert (await one.lists.queues(), await one.count(text)) == (set(), (0, 0, 0))
    assert await one.lists.held() == []


async def test_empty_batches_do_nothing(one):
    assert (await one.put(), await one.settle(END), await one.lists.hurry([])) == ([], [], None)
    assert (await one.take(queues=[]), await one.purge()) == ([], [])


async def test_a_process_with_no_lease_can_put_but_not_take(make_backend):
    sender = Process(make_backend())
    await sender.put("job")
    with pytest.raises(BrokerUnavailable, match="no lease"):
        await sender.take()
    assert await sender.count() == (1, 0, 0)


async def test_a_worker_gets_only_the_queues_and_the_track_that_it_asks_for(one, start, conf):
    await one.put("here", waiter("far", lane=ELSEWHERE), waiter("pool", lane=Lane(QUEUE, "pool")))
    stranger = await start(namespace=conf["namespace"] + "x")
    assert (await stranger.jobs(), await stranger.lists.queues()) == ([], set())
    assert (await one.count(), await one.lists.queues()) == ((2, 0, 0), {QUEUE, "elsewhere"})
    assert await one.jobs() == ["here"]
    assert await one.jobs(queues=[QUEUE, "elsewhere"]) == ["far"]
    assert await one.jobs(track="pool") == ["pool"]


async def test_a_request_is_bounded_by_number_and_by_size(one):
    await one.put(*"abcdefg", body=b"x" * 100)
    assert await one.jobs(0) == []
    assert await one.jobs(2) == ["a", "b"]
    assert await one.jobs(max_bytes=1) == ["c"]
    assert await one.jobs(max_bytes=200) == ["d", "e"]
    await one.put(*(waiter(key, body=b"x" * 100, limit_key=key) for key in "xyz"))
    assert len(await one.jobs(max_bytes=101)) == 2
    assert await one.count() == (3, 7, 0)


async def test_each_process_has_its_own_holds(one, start):
    other = await start()
    await one.put("a", "b")
    assert (await one.jobs(1), await other.jobs()) == (["a"], ["b"])
    assert (await one.lists.held(), await other.lists.held()) == (
        [one.holds["a"]],
        [other.holds["b"]],
    )
    assert not await other.lists.mark_started(one.holds["a"])
    assert await other.lists.settle([Settlement(one.holds["a"], c) for c in (END, RELEASE)]) == [
        False,
        False,
    ]


@pytest.mark.parametrize("change", Change)
async def test_a_settlement_is_made_once_even_if_asked_for_twice(one, change):
    await one.put("a", "b", sequence="s")
    await one.take()
    successor = waiter("a", 1, sequence="s") if change is REPLACE else None
    assert await one.settle(change, "a", successor=successor) == [True]
    counts = await one.count()
    assert await one.settle(change, "a", successor=successor) == [False]
    assert (await one.count(), await one.lists.held()) == (counts, [])


async def test_an_old_hold_does_nothing_to_a_job_that_its_process_has_taken_again(one):
    await one.put("job")
    await one.take()
    old = one.holds["job"]
    await one.settle(RELEASE, "job")
    await one.take()
    stale = [Settlement(old, change, waiter("job", 1)) for change in Change]
    assert await one.lists.settle(stale) == [False] * 4
    assert not await one.lists.mark_started(old)
    assert await one.lists.held() == [one.holds["job"]]


# Turns


async def test_only_a_higher_turn_replaces_a_message_and_it_keeps_its_place(one):
    await one.put(waiter("a", 1), waiter("b", 1), "c", sequence="s")
    assert await one.put(waiter("a", 1, body=b"again"), waiter("a", 0, body=b"old")) == ["a", "a"]
    await one.put(waiter("b", 2, body=b"new"), waiter("b", 2, body=b"again"))
    assert {(each.body, each.turn) for each in await one.take()} == {
        (b"a", 1),
        (b"new", 2),
        (b"c", 0),
    }

    await one.put(*"xyz", sequence="t")
    await one.put(*(waiter(job, 1, body=b"new", sequence="t") for job in "yx"))
    for expected in [("x", b"new"), ("y", b"new"), ("z", b"z")]:
        assert [(each.job, each.body) for each in await one.take()] == [expected]
        await one.settle(END, expected[0])


async def test_a_higher_turn_brings_its_own_line_and_delay(one):
    await one.put(waiter("sooner", delay=60), "later", "moved")
    await one.put(waiter("sooner", 1), waiter("later", 1, delay=60))
    await one.put(waiter("moved", 1, lane=Lane(QUEUE, "pool")))
    assert (await one.jobs(), await one.jobs(track="pool")) == (["sooner"], ["moved"])
    assert await one.count() == (0, 2, 1)


@pytest.mark.parametrize("change", Change)
async def test_a_turn_that_is_put_while_its_job_is_held_follows_whatever_is_settled(one, change):
    await one.put("a", "b", sequence="s")
    await one.take(1, ONE_AT_A_TIME)
    await one.put(waiter("a", 1, body=b"next", sequence="s"))
    assert (await one.jobs(), await one.lists.held()) == ([], [one.holds["a"]])
    assert await one.lists.mark_started(one.holds["a"])

    successor = waiter("a", 1, body=b"ignored", sequence="s") if change is REPLACE else None
    assert await one.settle(change, "a", successor=successor) == [True]
    assert await one.settle(END, "a") == [False]
    (taken,) = await one.take(9, ONE_AT_A_TIME)
    assert (taken.job, taken.turn, taken.body, taken.started) == ("a", 1, b"next", False)


# Sequences


async def test_a_sequence_goes_one_at_a_time_and_others_go_beside_it(one):
    await one.put(
        *(waiter(f"{key}{n}", sequence=key, priority=n) for n in range(3) for key in "ab")
    )
    await one.put(waiter("far", lane=ELSEWHERE, sequence="a"))
    assert await one.jobs(queues=["elsewhere"]) == ["far"]
    assert await one.count() == (2, 0, 4)
    for n in range(3):
        assert (await one.jobs(), await one.jobs()) == ([f"a{n}", f"b{n}"], [])
        await one.settle(END, f"a{n}", f"b{n}")


async def test_a_sequence_spans_tasks_and_tracks(one):
    await one.put(waiter("a", sequence="s", lane=Lane(QUEUE, "pool"), task="other"))
    await one.put("b", sequence="s")
    assert (await one.jobs(), await one.jobs(track="pool")) == ([], ["a"])
    await one.settle(END, "a")
    assert await one.jobs() == ["b"]


async def test_a_job_stays_first_in_its_sequence_until_it_has_ended(one):
    await one.put("a", "b", sequence="s")
    await one.take()
    await one.settle(RELEASE, "a")
    assert await one.jobs() == ["a"]
    await one.settle(REPLACE, "a", successor=waiter("a", 1, sequence="s", delay=MOMENT))
    assert await until(one.jobs) == ["a"]

    await one.settle(STEP_ASIDE, "a")
    await one.put(waiter("a", 1, sequence="s"))
    assert (await one.jobs(), await one.count()) == ([], (0, 0, 1))
    await one.put(waiter("a", 2, sequence="s"))
    assert await one.jobs() == ["a"]
    await one.settle(END, "a")
    assert await one.jobs() == ["b"]


async def test_a_job_with_no_sequence_leaves_no_trace_when_it_steps_aside(one):
    await one.put("job")
    await one.take()
    assert await one.settle(STEP_ASIDE, "job") == [True]
    assert (await one.count(), await one.lists.queues()) == ((0, 0, 0), set())


async def test_a_delay_runs_while_its_job_is_behind_another(one):
    delays = {"a": 0, "b": MOMENT, "c": 60, "d": 0}
    await one.put(*(waiter(job, sequence="s", delay=delay) for job, delay in delays.items()))
    await one.put("clock", delay=MOMENT * 2)
    assert await one.jobs(1) == ["a"]
    assert await until(one.jobs) == ["clock"]
    await one.settle(END, "a")
    assert await one.jobs() == ["b"]
    await one.settle(END, "b")
    assert (await one.jobs(), await one.delayed_names()) == ([], ["c"])


# Lines


async def test_a_line_stands_by_priority_and_then_in_the_order_of_putting(one):
    priorities = {"z": 0, "y": -1, "x": 1, "w": 0, "v": 2, "u": 1, "t": -2}
    await one.put(*(waiter(job, priority=priority) for job, priority in priorities.items()))
    assert await one.jobs() == [*"vxuzwyt"]


async def test_fair_keys_take_turns_and_a_lone_one_gets_every_slot(one):
    await one.put(*(f"a{n}" for n in range(9)), fair_key="a")
    assert await one.jobs(3) == ["a0", "a1", "a2"]
    await one.put("b0", "b1", fair_key="b")
    await one.put("c0", fair_key="c")
    await one.put(waiter("urgent", fair_key="a", priority=1))
    assert await one.jobs(7) == ["urgent", "a3", "a4", "b0", "c0", "a5", "b1"]
    await one.put("b2", fair_key="b")
    assert await one.jobs() == ["a6", "a7", "b2", "a8"]


async def test_a_job_gets_its_round_when_it_becomes_ready(one):
    await one.put("late", fair_key="b", delay=60)
    await one.put(*(f"a{n}" for n in range(6)), fair_key="a")
    await one.take(3)
    await one.lists.hurry(["late"])
    assert await one.jobs() == ["a3", "late", "a4", "a5"]


async def test_a_job_that_comes_back_ahead_stands_before_every_round(one):
    await one.put(*"abcde")
    await one.take(3)
    await one.settle(REPLACE, "a", successor=waiter("a", 1))
    await one.settle(RELEASE, "b")
    await one.settle(REPLACE, "c", successor=waiter("c", 1), ahead=True)
    await one.put("new", fair_key="new")
    taken = await one.take()
    assert names(taken) == ["b", "c", "d", "e", "new", "a"]
    assert {each.crashes for each in taken} == {0}


async def test_lines_take_turns_for_workers(one):
    lines = {"a": {}, "b": {"limit_key": "k"}, "c": {"task": "other"}, "d": {"lane": ELSEWHERE}}
    for line, where in lines.items():
        await one.put(*(f"{line}{n}" for n in range(9)), **where)
    queues = [QUEUE, "elsewhere"]
    singly = [job for _ in range(8) for job in await one.jobs(1, queues=queues)]
    assert (sorted(singly[:4]), sorted(singly[4:])) == tuple(
        [f"{x}{n}" for x in lines] for n in (0, 1)
    )
    assert sorted(await one.jobs(8, queues=queues)) == [f"{x}{n}" for x in lines for n in (2, 3)]


async def test_a_long_line_fills_the_room_that_short_ones_leave(one):
    await one.put(*(f"long{n}" for n in range(20)))
    await one.put(*(waiter(key, limit_key=key) for key in "abc"))
    assert sorted(await one.jobs(10)) == [*"abc", *(f"long{n}" for n in range(7))]


# Gates


async def test_a_concurrency_counts_the_held_jobs_of_each_limit_key(one, start):
    other, terms = await start(), {"task": LimitTerms("limit", 2, 0)}
    await one.put(*(waiter(f"{key}{n}", limit_key=key) for key in "ab" for n in range(4)))
    await one.put("free0", "free1", "free2", task="unlimited")
    assert sorted(await one.jobs(99, terms)) == ["a0", "a1", "b0", "b1", "free0", "free1", "free2"]
    assert await other.jobs(99, terms) == []
    await one.settle(END, "a0")
    assert await other.jobs(99, terms) == ["a2"]


@pytest.mark.parametrize("change", Change)
async def test_every_settlement_frees_a_place_at_once(one, change):
    await one.put("a", "b")
    assert (await one.jobs(9, ONE_AT_A_TIME), await one.jobs(9, ONE_AT_A_TIME)) == (["a"], [])
    await one.settle(change, "a", successor=waiter("a", 1) if change is REPLACE else None)
    assert await one.jobs(9, ONE_AT_A_TIME) == ["a" if change is RELEASE else "b"]


async def test_full_gates_do_not_hide_the_lines_behind_them(one):
    await one.put(*(waiter(f"{key}.{n}", limit_key=str(key)) for key in range(30) for n in (0, 1)))
    assert len(await one.jobs(30, ONE_AT_A_TIME)) == 30
    await one.put("small", limit_key="small")
    assert await one.jobs(1, ONE_AT_A_TIME) == ["small"]


async def test_a_changed_limit_applies_to_the_jobs_that_wait(one):
    await one.put(*"abcde")
    assert (await one.jobs(9, ONE_AT_A_TIME), await one.jobs(9, ONE_AT_A_TIME)) == (["a"], [])
    assert 0 <= (await one.ask(0, ONE_AT_A_TIME)).next_due <= PATIENCE + 0.01
    assert await until(lambda: one.jobs(9, {"task": LimitTerms("limit", 3, 0)})) == ["b", "c"]
    assert await until(one.jobs) == ["d", "e"]


@pytest.mark.parametrize("where", [{"task": "other"}, {"lane": ELSEWHERE}], ids=["task", "queue"])
async def test_lines_that_share_a_gate_take_turns(one, where):
    await one.put("a0", "a1", "a2")
    await one.put("b0", "b1", "b2", **where)
    order = []
    for _ in range(6):
        (job,) = await until(lambda: one.jobs(9, SHARED, [QUEUE, "elsewhere"]))
        assert await one.jobs(9, SHARED, [QUEUE, "elsewhere"]) == []
        await one.settle(END, job)
        order.append(job[0])
    assert "".join(order) in ("ababab", "bababa")


async def test_a_gate_keeps_its_room_for_another_workers_line_but_not_for_ever(one, start):
    other = await start()

    async def is_kept():
        """Only once the gate's patience has run out may it let a job by. Then start afresh."""
        await one.put("a0", "a1", "a2")
        await one.put("b0", "b1", lane=ELSEWHERE)
        assert await one.jobs(1, SHARED) == ["a0"]
        assert await other.jobs(1, SHARED, ["elsewhere"]) == []
        freed = time.monotonic()
        await one.settle(END, "a0")
        if late := await one.jobs(1, SHARED):
            assert time.monotonic() - freed > PATIENCE - 0.01
            await asyncio.gather(one.purge(), one.purge("elsewhere"))
            await one.settle(END, *late)
        return not late

    await until(is_kept)
    assert await other.jobs(1, SHARED, ["elsewhere"]) == ["b0"]
    assert await other.jobs(1, SHARED, ["elsewhere"]) == []
    await other.settle(END, "b0")
    assert await one.jobs(1, SHARED) == ["a1"]
    await one.settle(END, "a1")
    assert await until(lambda: one.jobs(1, SHARED)) == ["a2"]  # the other worker never came


async def test_a_purged_line_gives_up_its_turn_at_a_gate(one):
    await one.put("a0", "a1", waiter("b", lane=ELSEWHERE))
    await one.take(1, SHARED)
    assert (await one.jobs(1, SHARED, ["elsewhere"]), await one.jobs(1, SHARED)) == ([], [])
    await one.settle(END, "a0")
    await one.purge("elsewhere")
    assert await one.jobs(1, SHARED) == ["a1"]


async def test_a_rate_lets_one_job_of_each_limit_key_start_in_an_interval(one):
    await one.put(*(waiter(f"{key}{n}", limit_key=key) for key in "ab" for n in range(2)))
    taken = await one.take(9, SLOW)
    assert sorted((each.job, each.start_in) for each in taken) == [("a0", 0), ("b0", 0)]
    await one.settle(END, "a0", "b0")
    reply = await one.ask(9, SLOW)
    assert not reply.taken
    assert 0 < reply.next_due <= 100
    await one.purge()
    await one.put("a2", limit_key="a")
    assert await one.jobs(9, SLOW) == []  # the pace has outlasted the line


@pytest.mark.parametrize(
    "terms", [LimitTerms("limit", None, 0.001), LimitTerms("limit", 5, 0)], ids=str
)
async def test_a_rate_that_is_raised_or_removed_drops_the_start_that_it_had_booked(one, terms):
    await one.put("a")
    assert await one.jobs(9, SLOW) == ["a"]
    await one.put("b")
    assert await until(lambda: one.jobs(9, {"task": terms})) == ["b"]


async def test_a_line_that_waits_for_a_distant_time_is_due_again_before_then(one):
    await one.lists.hold_back("limit", "", 3600)
    await one.put("a")
    assert 10 < (await one.ask(9, SLOW)).next_due <= LONGEST_REST + 0.01


async def test_the_starts_within_the_horizon_are_handed_out_together(one):
    interval = HORIZON / 3.5
    await one.put(*"abcdefgh")
    terms = {"task": LimitTerms("limit", None, interval)}
    starts = [each.start_in for each in await one.take(9, terms)]
    assert starts == pytest.approx([n * interval for n in range(4)], abs=0.002)
    later = await until(lambda: one.take(9, terms))
    assert later[0].job == "e"
    assert all(0 <= each.start_in <= HORIZON + 0.002 for each in later)


async def test_a_start_that_was_not_used_is_given_back(one):
    await one.put(*"abc")
    assert (await one.jobs(9, SLOW), await one.jobs(9, SLOW)) == (["a"], [])
    await one.settle(END, "a", began=False)
    assert await one.jobs(9, SLOW) == ["b"]
    await one.settle(RELEASE, "b", began=False)
    assert await one.jobs(9, SLOW) == ["b"]
    await one.settle(END, "b")
    assert await one.jobs(9, SLOW) == []


@pytest.mark.parametrize(("unused", "is_free"), [("ab", True), ("ba", True), ("a", False)])
async def test_starts_are_given_back_unless_a_later_one_is_booked(one, unused, is_free):
    await one.put(*"abc")
    assert await one.jobs(1, {"task": LimitTerms("limit", None, HORIZON / 2)}) == ["a"]
    assert await one.jobs(1, SLOW) == ["b"]
    await one.settle(END, *unused, began=False)
    assert await one.jobs(1, SLOW) == ["c"] * is_free


async def test_a_gate_that_is_held_back_lets_nothing_through(one):
    await one.lists.hold_back("limit", "a", 100)
    await one.lists.hold_back("limit", "a", 0.001)
    await one.lists.hold_back("limit", "b", 4 * MOMENT)
    await one.put(*(waiter(key, limit_key=key) for key in "abc"))
    await one.put("shared", task="other", limit_key="a")
    through = []

    async def two_are_through():
        through.extend(await one.jobs(9, SHARED))
        return len(through) >= 2

    await until(two_are_through)
    assert (sorted(through), await one.jobs(9, SHARED)) == (["b", "c"], [])


async def test_giving_a_start_back_does_not_undo_a_holding_back(one):
    await one.put("a", "b")
    await one.take(1, SLOW)
    await one.lists.hold_back("limit", "", 200)
    await one.settle(RELEASE, "a", began=False)
    assert await one.jobs(9, SLOW) == []


# Debouncing


async def test_a_burst_is_one_job_with_the_last_body(one):
    assert await one.put(debounced("a"), debounced("b")) == ["a", "a"]
    assert await one.put(debounced("c"), debounced("a")) == ["a", "a"]
    assert await one.delayed() == [("a", b"c")]
    assert await one.count() == (0, 0, 1)
    await one.put(debounced("d", delay=0))
    assert [(each.job, each.body, each.merged) for each in await one.take()] == [("a", b"d", True)]


async def test_a_later_call_puts_a_job_off_within_the_first_ones_bound(one):
    await one.put(debounced("a", delay=30, max_delay=100), debounced("b", delay=90))
    await one.put(waiter("60", delay=60), waiter("120", delay=120))
    assert await one.delayed_names() == ["60", "a", "120"]
    await one.put(debounced("c", delay=500))
    assert await one.delayed_names() == ["60", "a", "120"]


async def test_a_job_in_its_line_gets_the_new_body_but_no_delay(one):
    await one.put(debounced("a", delay=0))
    assert await one.put(debounced("b")) == ["a"]
    assert [(each.job, each.body) for each in await one.take()] == [("a", b"b")]


@pytest.mark.parametrize("change", [None, RELEASE, REPLACE, STEP_ASIDE])
async def test_calls_after_a_job_was_taken_make_exactly_one_more(one, change):
    await one.put(debounced("a", delay=0))
    await one.take()
    if change is not None:
        successor = replace(debounced("a"), turn=1) if change is REPLACE else None
        await one.settle(change, "a", successor=successor)
    assert await one.put(debounced("b"), debounced("c"), debounced("d", delay=0)) == ["b"] * 3
    if change is not None:
        await one.put(replace(debounced("a", delay=0), turn=2))
        assert await one.jobs() == ["a"]
    await one.settle(END, "a")
    assert [(each.job, each.body) for each in await one.take()] == [("b", b"d")]


async def test_a_successor_is_not_marked_as_merged(one):
    await one.put(debounced("a"), debounced("b", delay=0))
    await one.take()
    await one.settle(REPLACE, "a", successor=waiter("a", 1, sequence="burst"))
    assert [(each.body, each.merged) for each in await one.take()] == [(b"a", False)]


# Hurrying


async def test_a_hurried_job_loses_its_delay_but_keeps_its_place(one):
    await one.put("a", "b", "c", sequence="s", delay=60)
    await one.lists.hurry(["b", "unknown"])
    assert await one.jobs() == []
    await one.lists.hurry(["a"])
    assert await one.jobs() == ["a"]
    await one.lists.hurry(["a"])
    assert await one.settle(END, "a") == [True]
    assert await one.jobs() == ["b"]


async def test_nothing_is_merged_into_a_hurried_job(one):
    await one.put(debounced("a"))
    await one.lists.hurry(["a"])
    assert await one.put(debounced("b")) == ["b"]
    assert [(each.job, each.body) for each in await one.take()] == [("a", b"a")]


async def test_a_hurried_job_that_has_stepped_aside_is_forgotten(one):
    await one.put("a", "b", sequence="s")
    await one.take()
    await one.settle(STEP_ASIDE, "a")
    await one.lists.hurry(["a"])
    assert await one.jobs() == ["b"]


async def test_a_tag_hurries_the_turns_that_have_it(one):
    tagged = {"a": ("x", "y"), "b": ("y",), "c": ("xx",), "d": ()}
    await one.put(*(waiter(job, delay=60, tags=tags) for job, tags in tagged.items()))
    await one.lists.hurry_tagged(["x", "y", "unknown"])
    assert sorted(await one.jobs(9)) == ["a", "b"]

    await one.settle(REPLACE, "a", successor=waiter("a", 1, delay=60))
    await one.settle(REPLACE, "b", successor=waiter("b", 1, delay=60, tags=("x",)))
    await one.put(waiter("c", 1, delay=60))
    await one.lists.hurry_tagged(["x", "xx"])
    assert await one.jobs(9) == ["b"]


async def test_a_tag_hurries_more_than_a_page_of_jobs(one):
    await one.put(*(waiter(f"j{n}", delay=60, tags=("x", "y")) for n in range(PAGE + 1)))
    await one.lists.hurry_tagged(["x", "y"])
    assert await one.lists.count(QUEUE) == (PAGE + 1, 0, 0)


async def test_a_start_is_booked_after_the_others_and_never_at_a_gate_that_is_held_back(one):
    await one.put("a", waiter("b", limit_key="k"))
    assert await one.lists.book_start("limit", "k", 100) == 0
    assert await one.jobs(9, SLOW) == ["a"]
    assert 50 < await one.lists.book_start("limit", "", 100) <= 100
    assert await one.lists.book_start("limit", "", 100) is None
    assert await one.lists.book_start("limit", "k", 0) == 0
    await one.lists.hold_back("limit", "k", 100)
    assert await one.lists.book_start("limit", "k", 0) is None


async def test_a_start_that_is_booked_far_ahead_is_not_given_to_another_job(one):
    gap, began = 0.25, time.monotonic()
    await one.put("a")
    await one.lists.book_start("limit", "", gap)
    await one.lists.book_start("limit", "", gap)
    (taken,) = await until(lambda: one.take(9, {"task": LimitTerms("limit", None, gap)}))
    assert time.monotonic() + taken.start_in - began > 2 * gap - 0.01


# Evictions


async def test_an_evicted_holders_jobs_come_back_ahead_with_a_crash_counted(one, start):
    doomed, terms = await start(), {"task": LimitTerms("limit", 2, 0)}
    await one.put(waiter("a", sequence="s"), "b", "c", waiter("d", sequence="s"))
    assert await doomed.jobs(9, terms) == ["a", "b"]
    assert await doomed.lists.mark_started(doomed.holds["a"])
    assert await one.jobs(9, terms) == []
    await doomed.vanish()
    taken = await until(lambda: one.take(9, terms))
    assert [(t.job, t.crashes, t.started) for t in taken] == [("a", 1, True), ("b", 1, False)]

    for change in Change:
        assert await doomed.settle(change, "b", successor=waiter("b", 1)) == [False]
    assert not await doomed.lists.mark_started(doomed.holds["b"])
    assert (await doomed.lists.held(), await one.count()) == ([], (1, 2, 1))

    await one.settle(RELEASE, "a")
    assert [(t.job, t.crashes, t.started) for t in await one.take(9, terms)] == [("a", 1, True)]
    await one.settle(REPLACE, "a", successor=waiter("a", 1, sequence="s"), ahead=True)
    assert [(t.job, t.crashes, t.started) for t in await one.take(9, terms)] == [("a", 0, False)]


async def test_an_evicted_holders_jobs_are_handed_out_once_at_a_shut_gate(one, start):
    doomed, terms = await start(), {"task": LimitTerms("limit", 2, 0)}
    await one.put(*"abc")
    assert await doomed.jobs(9, terms) == ["a", "b"]
    await one.lists.hold_back("limit", "", 100)
    await doomed.vanish()

    taken = []

    async def both_are_out():
        taken.extend(await one.take(9, terms))
        return len(taken) >= 2

    await until(both_are_out)
    assert [(t.job, t.crashes, t.start_in) for t in taken] == [(job, 1, math.inf) for job in "ab"]
    for job in "ba":
        await one.settle(REPLACE, job, successor=waiter(job, 1), ahead=True)
    assert (await one.jobs(9, terms), await one.count()) == ([], (3, 0, 0))


async def test_a_released_job_that_was_marked_as_started_has_a_crash(one):
    await one.put("job")
    await one.take()
    assert all([await one.lists.mark_started(one.holds["job"]) for _ in range(2)])
    await one.settle(RELEASE, "job")
    assert [(each.crashes, each.started) for each in await one.take()] == [(1, True)]


async def test_an_evicted_holder_can_end_a_turn_that_nobody_has_taken_over(one, start):
    doomed = await start()
    await one.put(waiter("a", sequence="s"), waiter("b", sequence="s"), "c")
    await doomed.take()
    await one.put(waiter("c", 1))
    await doomed.vanish()

    async def evicted():
        await one.ask(0)
        return await one.count() == (2, 0, 1)

    await until(evicted)
    assert await doomed.settle(RELEASE, "a") == [False]
    assert await doomed.settle(END, "a", "c") == [True, False]
    assert sorted((t.job, t.turn, t.crashes) for t in await one.take()) == [
        ("b", 0, 0),
        ("c", 1, 0),
    ]


# Knowing when to ask


async def test_next_due_is_never_later_than_the_next_job(one):
    await one.put(waiter("far", lane=ELSEWHERE, delay=5), waiter("pool", lane=Lane(QUEUE, "pool")))
    assert (await one.ask()).next_due == math.inf
    await one.put("later", delay=60)
    assert 10 < (await one.ask()).next_due <= 60.01
    await one.put("a", "b")
    assert [(await one.ask(most)).next_due <= 0.001 for most in (0, 1)] == [True, True]
    assert 10 < (await one.ask()).next_due <= 60.01


async def test_a_watcher_hears_of_whatever_may_let_it_take_a_job(one, start):
    other, changed = await start(), asyncio.Event()
    unwatch = one.lists.watch(QUEUE, changed.set)

    async def hears_of(action):
        with contextlib.suppress(TimeoutError):
            while True:  # until earlier news has arrived
                changed.clear()
                await asyncio.wait_for(changed.wait(), MOMENT)
        await action
        await asyncio.wait_for(changed.wait(), 20)

    await hears_of(other.put("delayed", delay=60))
    await hears_of(other.put("a", "b", sequence="s"))
    await other.take()
    await hears_of(other.settle(END, "a"))
    await other.take()
    await hears_of(other.settle(RELEASE, "b"))
    await other.take()
    await hears_of(other.lists.hurry(["delayed"]))

    await other.put("far", lane=ELSEWHERE)
    assert await other.jobs(1, SLOW, ["elsewhere"]) == ["far"]
    assert await one.jobs(1, SLOW) == []
    await hears_of(other.settle(END, "far", began=False))
    assert await one.jobs(1, SLOW) == ["delayed"]
    await hears_of(other.vanish())
    unwatch()


# Listing and purging


async def test_the_jobs_that_wait_for_a_time_are_listed_by_that_time(one):
    await one.put(*(waiter(str(delay), delay=delay) for delay in (300, 100, 200)), "ready")
    await one.put(waiter("first", sequence="s"), waiter("behind", sequence="s", delay=50))
    await one.put("far", lane=ELSEWHERE, delay=50)
    assert await one.delayed_names() == ["behind", "100", "200", "300"]
    assert await one.count() == (2, 0, 4)


async def test_a_purge_removes_all_that_nobody_holds(one):
    await one.put(*(waiter(f"{key}{n}", sequence=key) for key in ("held", "aside") for n in (0, 1)))
    await one.take()
    await one.settle(STEP_ASIDE, "aside0")
    await one.put("ready", waiter("later", delay=60), debounced("a"), debounced("b"))
    await one.put(waiter("pool", lane=Lane(QUEUE, "pool")), waiter("far", lane=ELSEWHERE))

    purged = await one.purge()
    assert sorted(names(purged)) == ["a", "aside1", "held1", "later", "pool", "ready"]
    assert Stored("a", QUEUE, b"b", True) in purged
    assert (await one.count(), await one.count("elsewhere")) == ((0, 1, 0), (1, 0, 0))
    await one.put(waiter("held2", sequence="held"), waiter("aside2", sequence="aside"))
    assert await one.jobs() == ["aside2"]
    await one.settle(END, "held0")
    assert await one.jobs() == ["held2"]


async def test_a_purge_lets_no_later_job_of_a_sequence_go_on(one):
    await one.put(*map(str, range(1200)), sequence="s")
    left = 1200
    while page := await one.lists.purge(QUEUE):
        assert sorted(map(int, names(page))) == [*range(left - len(page), left)]
        left -= len(page)
    assert (left, await one.lists.queues()) == (0, set())


async def test_a_purge_goes_on_past_many_jobs_that_have_stepped_aside(one):
    await one.put("first", delay=60)
    await one.put(*(waiter(str(n), sequence=str(n)) for n in range(1200)))
    await one.put("last", delay=60)
    while jobs := await one.jobs(1000):
        await one.settle(STEP_ASIDE, *jobs)
    assert (sorted(names(await one.purge())), await one.lists.queues()) == (
        ["first", "last"],
        set(),
    )


# At large


@pytest.mark.parametrize("key", ["sequence", "fair_key", "limit_key"])
async def test_large_batches_are_put_evicted_taken_and_settled(one, start, key):
    doomed, jobs = await start(), [str(n) for n in range(2100)]
    terms = ONE_AT_A_TIME if key == "limit_key" else {}
    assert await one.put(*(waiter(job, delay=0.001, **{key: job}) for job in jobs)) == jobs

    async def has_all(process):
        await process.take(1000, terms)
        return len(process.holds) == len(jobs)

    await until(lambda: has_all(doomed))
    await doomed.vanish()
    await until(lambda: has_all(one))
    assert set(await one.lists.held()) == set(one.holds.values())
    assert await one.settle(END, *jobs) == [True] * len(jobs)
    assert await one.lists.queues() == set()


@pytest.mark.one_server
async def test_keys_with_no_jobs_leave_nothing_behind(one, stored_items):
    async def use(keys):
        for key in keys:
            where = {"limit_key": key, "fair_key": key, "lane": Lane(key, LANE.track)}
            await one.put(*(f"{key}.{n}" for n in range(3)), sequence=key, **where)
            await one.put(f"{key}.3", f"{key}.4", task="other", **where)
            await one.put(f"{key}.5", f"{key}.6", sequence="d", delay=9, max_delay=9, **where)
        for change in (RELEASE, END, STEP_ASIDE):
            await one.settle(change, *await one.jobs(99, SHARED, keys))
        held = await one.jobs(99, SHARED, keys)
        for key in keys:
            await one.purge(key)
        await one.settle(END, *held)

    await use(["first"])
    before = stored_items()
    await use([f"key{n}" for n in range(8)])
    await until(lambda: stored_items() <= before)


async def test_order_and_limits_hold_through_a_random_history(one, start):
    chance, processes = random.Random(18), [one, await start()]
    terms = dict.fromkeys(["task", "other"], LimitTerms("limit", 2, 0))
    queues, numbers = [QUEUE, "elsewhere"], itertools.count()
    unfinished, holders, aside = {}, {}, set()  # the first is in the order of putting

    def new_waiter():
        return waiter(
            str(next(numbers)),
            lane=chance.choice([LANE, ELSEWHERE]),
            task=chance.choice(["task", "other", "free"]),
            limit_key=chance.choice(["", "a", "b"]),
            fair_key=chance.choice(["", "a", "b"]),
            sequence=chance.choice(["", "", "a", "b", "c"]),
            priority=chance.choice([0, 0, 1]),
            delay=chance.choice([0, 0, 0.002]),
        )

    def next_turn(job):
        old = unfinished[job]
        unfinished[job] = replace(old, turn=old.turn + 1, body=chance.randbytes(4))
        return unfinished[job]

    async def take(process):
        for taken in await process.take(chance.randint(1, 6), terms, queues):
            mine = unfinished[taken.job]
            assert taken.job not in holders.keys() | aside
            assert (taken.turn, taken.body) == (mine.turn, mine.body)
            holders[taken.job] = process
            place = (mine.lane, mine.sequence)
            first = next(w for w in unfinished.values() if (w.lane, w.sequence) == place)
            assert first is mine or not mine.sequence
        gated = [unfinished[job].limit_key for job in holders if unfinished[job].task in terms]
        assert all(gated.count(key) <= 2 for key in gated)

    async def settle(job, change):
        successor = next_turn(job) if change is REPLACE else None
        assert await holders.pop(job).settle(change, job, successor=successor) == [True]
        if change is END:
            del unfinished[job]
        elif change is STEP_ASIDE:
            aside.add(job)

    for step in range(400):
        if (roll := chance.random()) < 0.15:
            batch = [new_waiter() for _ in range(chance.randint(1, 4))]
            unfinished.update({each.job: each for each in batch})
            await one.put(*batch, batch[0])
        elif roll < 0.45:
            await take(chance.choice(processes))
        elif roll < 0.9 and holders:
            await settle(chance.choice([*holders]), chance.choice([END, END, *Change]))
        elif aside:
            aside.remove(job := min(aside))
            await one.put(next_turn(job))
        if step % 20 == 0:
            counts = [await one.count(queue) for queue in queues]
            assert sum(each.held for each in counts) == len(holders)
            assert sum(map(sum, counts)) == len(unfinished) - len(aside)

    await one.put(*map(next_turn, sorted(aside)))
    aside.clear()

    async def all_have_ended():
        await take(one)
        for job in [*holders]:
            await settle(job, END)
        return not unfinished

    await until(all_have_ended)
    assert await one.lists.queues() == set()
