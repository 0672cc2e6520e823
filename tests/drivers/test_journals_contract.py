"""What every store driver must do for durable jobs."""

import asyncio
import math
import time

import pytest

from aqworker.drivers.journals import (
    NO_QUEUE,
    EncodedEntry,
    Head,
    JournalWriter,
    Ownership,
    PostResult,
    PostTerms,
    Suspension,
    Woken,
)
from tests.support.drivers import Ear, numbered
from tests.support.waiting import until

pytestmark = [pytest.mark.on("sqlite", "redis", "postgres"), pytest.mark.slow]

HELD, CONTESTED, SUPERSEDED, MISSING, BEHIND = Ownership
STORED, ENDED, FULL = PostResult
KEY = ":job"
RUN = JournalWriter(KEY, 0, 0, "first")
NEXT_TURN = JournalWriter(KEY, 1, 0, "next")
SIGNAL = PostTerms(60, 10_000, 2**30)
OUTCOME = SIGNAL._replace(ttl=None)
MOMENT = 0.05


@pytest.fixture
async def journals(make_backend):
    """No message outlasts a test, since a suspended one would never expire."""
    journals = make_backend().store.journals
    yield journals
    for queue in await journals.queues():
        while page := await journals.suspended(queue):
            await journals.dismiss(page)


def line(id):
    return EncodedEntry(id, id.encode())


async def begin(journals, key=KEY, ttl=60):
    holder = RUN._replace(job=key)
    assert (await journals.open(key, holder, ttl, create=True))[0] is HELD
    return holder


async def suspend(journals, key=KEY, *, delay=60, tags=(), queue="jobs", payload=b"next", ttl=60):
    """Begin a job and suspend it. Return what waking it gives."""
    suspension = Suspension(queue, payload, delay, tags)
    assert await journals.suspend(key, await begin(journals, key), 0, suspension, ttl) is HELD
    return Woken(key, key, 1, queue, payload)


async def standings(journals, holder, key=KEY):
    """Try each of a holder's writes."""
    return {
        (await journals.append(key, holder, [line("stray")]))[0],
        await journals.emit(key, holder, 0, [b"stray"]),
        await journals.suspend(key, holder, 0, Suspension("jobs", b"stray", 0, ()), 60),
    }


async def due(journals, lease=60):
    return (await journals.take_due(lease))[0]


async def until_gone(journals, key=KEY):
    async def is_gone():
        return await journals.head(key) is None

    await until(is_gone)


async def let_a_moment_pass(journals):
    await begin(journals, ":clock", ttl=MOMENT)
    await until_gone(journals, ":clock")


# Holders


async def test_a_journal_that_was_never_made_is_missing(journals):
    assert await journals.open(KEY, RUN, 60, create=False) == (MISSING, None)
    assert await standings(journals, RUN) == {MISSING}
    assert await journals.post(KEY, line("a"), OUTCOME, 60) == (ENDED, None)
    await journals.end(KEY, KEY, 60, keep_entries=True)
    await journals.forget_items(KEY, KEY)
    assert not await journals.hand_over(KEY, KEY, ":new", 60)
    assert await journals.head(KEY) is None
    assert await journals.entries(KEY, 0) == await journals.items(KEY, 0) == []


async def test_entries_keep_their_order_and_each_id_is_taken_once(journals):
    for _ in range(2):
        assert await journals.open(KEY, RUN, 60, True) == (HELD, Head(KEY, 0, 0, 0, False))
    for _ in range(2):
        assert await journals.append(KEY, RUN, [line("b"), line("a")]) == (HELD, 2)
    assert await journals.post(KEY, line("c"), SIGNAL, 60) == (STORED, None)
    again = [
        EncodedEntry("c", b"other"),
        line("d"),
        EncodedEntry("d", b"other"),
        EncodedEntry("e" * 64, b""),
    ]
    assert await journals.append(KEY, RUN, again) == (HELD, 5)
    assert await journals.append(KEY, RUN, []) == (HELD, 5)
    assert await journals.entries(KEY, 0) == [b"b", b"a", b"c", b"d", b""]
    assert await journals.entries(KEY, 3) == [b"d", b""]
    assert await journals.entries(KEY, 5) == await journals.entries(KEY, 99) == []


async def test_an_id_may_be_any_word(journals):
    ids = ["job", "turn", "run", "entries", "0", "1", "e0", "-1", "a b:c"]
    await begin(journals)
    assert await journals.append(KEY, RUN, [line(id) for id in ids]) == (HELD, len(ids))
    assert await journals.entries(KEY, 0) == [id.encode() for id in ids]


async def test_items_that_are_emitted_again_are_stored_once(journals):
    await begin(journals)
    for start, items in [(0, [b"a", b""]), (0, [b"a", b""]), (2, [b"\0\xff"]), (0, [b"a", b""])]:
        assert await journals.emit(KEY, RUN, start, items) is HELD
    assert await journals.items(KEY, 0) == [b"a", b"", b"\0\xff"]
    assert await journals.items(KEY, 2) == [b"\0\xff"]
    assert await journals.open(KEY, NEXT_TURN, 60, False) == (HELD, Head(KEY, 0, 3, 3, False))


async def test_of_two_equal_runs_the_last_to_open_holds_the_journal(journals):
    twin = RUN._replace(run="twin")
    await begin(journals)
    assert await standings(journals, twin) == {CONTESTED}
    assert (await journals.open(KEY, twin, 60, False))[0] is HELD
    assert await standings(journals, RUN) == {CONTESTED}
    assert await journals.append(KEY, twin, [line("a")]) == (HELD, 1)


@pytest.mark.parametrize(
    ("loser", "standing"),
    [
        (JournalWriter(KEY, 10, 9, "fewer crashes"), CONTESTED),
        (JournalWriter(KEY, 9, 11, "earlier turn"), SUPERSEDED),
        (JournalWriter(":other", 11, 11, "another job"), SUPERSEDED),
    ],
    ids=["fewer crashes", "earlier turn", "another job"],
)
async def test_an_earlier_run_changes_nothing(journals, loser, standing):
    winner = JournalWriter(KEY, 10, 10, "winner")
    await journals.open(KEY, winner, 60, create=True)
    assert await journals.open(KEY, loser, 60, create=True) == (standing, None)
    assert await standings(journals, loser) == {standing}
    assert await journals.append(KEY, winner, []) == (HELD, 0)
    assert (await journals.items(KEY, 0), await journals.count("jobs")) == ([], 0)
    assert (await journals.open(KEY, JournalWriter(KEY, 11, 0, "later"), 60, False))[0] is HELD


async def test_long_lists_are_read_in_pages(journals):
    bodies = numbered(2100)
    await begin(journals)
    await journals.append(KEY, RUN, [EncodedEntry(body.decode(), body) for body in bodies])
    await journals.emit(KEY, RUN, 0, bodies)
    for read in (journals.entries, journals.items):
        found = []
        while page := await read(KEY, len(found)):
            assert 100 <= len(page) <= 1000
            found += page
        assert found == bodies


async def test_a_page_is_cut_by_its_size_but_never_empty(journals):
    sizes = [1, 2**22 + 1, 2, 3]
    await begin(journals)
    await journals.append(KEY, RUN, [EncodedEntry(str(size), b"x" * size) for size in sizes])
    pages = [list(map(len, await journals.entries(KEY, start))) for start in range(3)]
    assert pages in ([sizes[:2], sizes[1:2], sizes[2:]], [sizes[:1], sizes[1:2], sizes[2:]])


@pytest.mark.parametrize("odd", ["a\0b", "{é} *\n'%", "long" * 5000], ids=len)
async def test_keys_and_tags_are_any_text(journals, odd):
    woken = await suspend(journals, f":{odd}", tags=[odd, odd], payload=b"\0\xff\n")
    await suspend(journals, f":{odd}!", tags=[f"{odd}!", odd[:-1], ""])
    await journals.wake([odd])
    assert await due(journals) == [woken]
    assert await journals.head(woken.key) == Head(woken.job, 0, 0, 0, False)


async def test_namespaces_share_nothing(journals, make_backend):
    other = make_backend(namespace="other").store.journals
    await suspend(journals, tags=["tag"])
    await other.wake(["tag"])
    assert (await other.head(KEY), await other.queues()) == (None, set())
    assert await other.take_due(60) == ([], math.inf)
    assert await due(journals) == []


# Posts


async def test_a_signal_that_comes_first_is_kept_for_the_run_that_creates_the_journal(journals):
    for _ in range(2):
        assert await journals.post(KEY, line("early"), SIGNAL, 60) == (STORED, None)
    assert await journals.head(KEY) == Head("", 1, 0, 0, False)
    assert await journals.open(KEY, RUN, 60, create=False) == (MISSING, None)
    assert not await journals.hand_over(KEY, KEY, ":new", 60)
    assert await journals.open(KEY, RUN, 60, create=True) == (HELD, Head(KEY, 1, 0, 0, False))
    assert await journals.entries(KEY, 0) == [b"early"]


async def test_a_full_journal_takes_only_a_repeat(journals):
    async def post(id, max_entries, max_bytes):
        return (await journals.post(KEY, line(id), PostTerms(60, max_entries, max_bytes), 60))[0]

    assert await post("large", 9, 4) is FULL
    await journals.append(KEY, await begin(journals), [line("12")])
    assert [await post("345", 1, 99), await post("345", 9, 4)] == [FULL, FULL]
    assert [await post("345", 2, 5), await post("345", 2, 5)] == [STORED, STORED]
    assert await journals.entries(KEY, 0) == [b"12", b"345"]


async def test_followers_hear_of_posts_and_items(journals, make_backend):
    ear, other = Ear(), Ear()
    elsewhere = make_backend().store.journals
    leave = [elsewhere.follow(KEY, ear), elsewhere.follow(":other", other)]
    await until(lambda: ear.listening and other.listening)
    await journals.post(KEY, line("a"), SIGNAL, 60)
    await until(lambda: ear.heard)
    await begin(journals)
    ear.heard.clear()
    await journals.emit(KEY, RUN, 0, [b"item"])
    await until(lambda: ear.heard)
    assert (set(ear.heard), other.heard) == ({b""}, [])
    for each in leave:
        each()


# Suspensions


async def test_a_suspended_job_has_the_next_turn_and_no_holder(journals):
    crashed, suspension = RUN._replace(crashes=3), Suspension("jobs", b"next", 60, ["tag"])
    await journals.open(KEY, crashed, 60, create=True)
    assert await journals.suspend(KEY, crashed, 0, suspension, 60) is HELD
    assert await journals.suspend(KEY, crashed, 0, suspension, 60) in (HELD, SUPERSEDED)
    assert await journals.open(KEY, crashed, 60, create=True) == (SUPERSEDED, None)
    assert await journals.append(KEY, crashed, [line("a")]) == (SUPERSEDED, 0)
    assert await journals.suspended("jobs") == [Woken(KEY, KEY, 1, "jobs", b"next")]
    assert (await journals.open(KEY, NEXT_TURN, 60, create=False))[0] is HELD
    assert await journals.take_due(60) == ([], math.inf)
    assert (await journals.count("jobs"), await journals.queues()) == (0, set())


async def test_a_job_with_unseen_entries_is_not_suspended(journals):
    suspension = Suspension("jobs", b"next", 60, ())
    await begin(journals)
    await journals.post(KEY, line("a"), OUTCOME, 60)
    assert await journals.suspend(KEY, RUN, 0, suspension, 60) is BEHIND
    assert await journals.count("jobs") == 0
    assert await journals.suspend(KEY, RUN, 1, suspension, 60) is HELD


async def test_a_post_wakes_a_job_unless_someone_has_it_under_a_lease(journals):
    woken = await suspend(journals)
    assert await journals.post(KEY, line("a"), OUTCOME, 30) == (STORED, woken)
    assert await journals.post(KEY, line("b"), SIGNAL, 30) == (STORED, None)
    assert await journals.take_due(60) == ([], pytest.approx(25, abs=5))
    assert await journals.count("jobs") == 1


async def test_a_job_is_due_after_its_delay_and_again_after_each_lease(journals):
    woken = await suspend(journals, delay=MOMENT)
    await suspend(journals, ":later", delay=3600)
    for _ in range(2):
        assert await until(lambda: due(journals, lease=MOMENT)) == [woken]
    await let_a_moment_pass(journals)
    assert await journals.post(KEY, line("a"), SIGNAL, MOMENT) == (STORED, woken)
    assert await until(lambda: due(journals)) == [woken]
    assert await journals.post(KEY, line("b"), SIGNAL, 60) == (STORED, None)
    for _ in range(2):
        await journals.dismiss([woken])
    assert await journals.take_due(60) == ([], pytest.approx(3590, abs=10.1))


async def test_dismissing_spares_the_message_of_another_job_or_turn(journals):
    woken = await suspend(journals)
    await journals.dismiss([])
    await journals.dismiss([woken._replace(turn=0), woken._replace(job=":other")])
    assert await journals.suspended("jobs") == [woken]


async def test_any_tag_wakes_a_job_but_not_one_from_an_earlier_suspension(journals):
    await suspend(journals, tags=["old"])
    await journals.open(KEY, NEXT_TURN, 60, create=False)
    await journals.suspend(KEY, NEXT_TURN, 0, Suspension("jobs", b"again", 60, ["a", "b"]), 60)
    await journals.wake([])
    await journals.wake(["old", "unknown"])
    assert await due(journals) == []
    await journals.wake(["unknown", "b"])
    assert await due(journals) == [Woken(KEY, KEY, 2, "jobs", b"again")]


async def test_many_jobs_are_woken_by_one_tag_and_each_is_taken_once(journals, make_backend):
    async def drain(journals):
        taken = []
        while page := await due(journals):
            taken += page
        return taken

    all = await asyncio.gather(*[suspend(journals, f":{n}", tags=["all"]) for n in range(520)])
    await journals.wake(["all"])
    first, wait = await journals.take_due(60)
    assert wait == 0 or len(first) == len(all)
    ours, theirs = await asyncio.gather(drain(journals), drain(make_backend().store.journals))
    assert sorted(first + ours + theirs) == sorted(all)


async def test_suspended_jobs_are_counted_and_listed_by_queue(journals):
    odd = "{é} *:"
    woken = [await suspend(journals, f":{n}", queue=q) for n, q in enumerate([odd, odd, "b"])]
    assert [await journals.count(queue) for queue in (odd, "b", "c")] == [2, 1, 0]
    assert sorted(await journals.suspended(odd)) == woken[:2]
    assert (await journals.suspended("c"), await due(journals)) == ([], [])
    await journals.dismiss(woken[:1])
    assert await journals.queues() == {odd, "b"}
    await journals.dismiss(woken[1:2])
    assert await journals.queues() == {"b"}


async def test_a_post_that_races_a_suspension_is_never_missed(journals, make_backend):
    poster, suspension = make_backend().store.journals, Suspension("jobs", b"next", 60, ())

    async def race(key):
        holder = await begin(journals, key)
        standing, *posts = await asyncio.gather(
            journals.suspend(key, holder, 0, suspension, 60),
            poster.post(key, line("a"), SIGNAL, 60),
            poster.post(key, line("b"), OUTCOME, 60),
        )
        assert sorted(await journals.entries(key, 0)) == [b"a", b"b"]
        return standing, sum(woken is not None for _, woken in posts)

    assert set(await asyncio.gather(*[race(f":{n}") for n in range(30)])) <= {
        (HELD, 1),
        (BEHIND, 0),
    }


async def test_a_reminder_falls_due_in_no_queue_and_replaces_the_one_before_it(journals):
    first = Woken("reminder", "first", 0, NO_QUEUE, b"\0first")
    second = Woken("reminder", "second", 0, NO_QUEUE, b"second")
    await journals.remind(first, 60)
    assert await journals.take_due(60) == ([], pytest.approx(55, abs=5.1))
    assert (await journals.queues(), await journals.head("reminder")) == (set(), None)
    for reminder in (first, second):
        await journals.remind(reminder, MOMENT)
        assert await until(lambda: due(journals)) == [reminder]
    await journals.dismiss([first])
    assert await journals.take_due(60) == ([], pytest.approx(55, abs=5.1))
    await journals.dismiss([second])
    assert await journals.take_due(60) == ([], math.inf)


# Endings


@pytest.fixture
async def written(journals):
    await journals.append(KEY, await begin(journals), [line("entry")])
    await journals.emit(KEY, RUN, 0, [b"item"])


@pytest.mark.usefixtures("written")
async def test_a_journal_that_ends_without_its_entries_keeps_only_its_stream(journals):
    await journals.forget_items(KEY, KEY)
    await journals.end(KEY, KEY, 60, keep_entries=False)
    assert await journals.open(KEY, NEXT_TURN, 60, create=True) == (SUPERSEDED, None)
    assert await standings(journals, RUN) == {SUPERSEDED}
    for terms in (SIGNAL, OUTCOME):
        assert await journals.post(KEY, line("late"), terms, 60) == (ENDED, None)
    assert not await journals.hand_over(KEY, KEY, ":new", 60)
    await journals.forget_items(KEY, ":other")
    assert await journals.head(KEY) == Head(KEY, 0, 1, 4, True)
    assert (await journals.entries(KEY, 0), await journals.items(KEY, 0)) == ([], [b"item"])
    await journals.forget_items(KEY, KEY)
    assert (await journals.head(KEY), await journals.items(KEY, 0)) == (
        Head(KEY, 0, 0, 0, True),
        [],
    )


@pytest.mark.usefixtures("written")
async def test_a_journal_that_ends_with_its_entries_takes_outcomes_but_no_signals(journals):
    await journals.end(KEY, ":other", 60, keep_entries=False)
    await journals.end(KEY, KEY, 60, keep_entries=True)
    await journals.end(KEY, KEY, 60, keep_entries=False)
    await journals.forget_items(KEY, KEY)
    assert await journals.post(KEY, line("signal"), SIGNAL, 60) == (ENDED, None)
    assert await journals.post(KEY, line("outcome"), OUTCOME, 60) == (STORED, None)
    assert await journals.head(KEY) == Head(KEY, 2, 1, 4, True)
    assert await journals.entries(KEY, 0) == [b"entry", b"outcome"]


async def test_a_journal_with_only_posts_can_end(journals):
    await journals.post(KEY, line("a"), SIGNAL, 60)
    await journals.end(KEY, KEY, 60, keep_entries=True)
    assert await journals.post(KEY, line("b"), SIGNAL, 60) == (ENDED, None)
    assert await journals.open(KEY, RUN, 60, create=True) == (SUPERSEDED, None)
    assert not await journals.hand_over(KEY, KEY, ":new", 60)


async def test_the_message_of_a_job_that_ends_falls_due(journals):
    woken = await suspend(journals)
    await journals.end(KEY, KEY, 60, keep_entries=False)
    assert await due(journals) == [woken]


@pytest.mark.usefixtures("written")
async def test_a_resumed_job_takes_over_the_journal_from_its_first_turn(journals):
    failed, resumed = JournalWriter(KEY, 5, 2, "failed"), JournalWriter(":new", 0, 0, "resumed")
    await journals.open(KEY, failed, 60, create=False)
    await journals.end(KEY, KEY, 60, keep_entries=True)
    assert not await journals.hand_over(KEY, ":other", ":new", 60)
    assert await journals.hand_over(KEY, KEY, ":new", 60)
    await journals.end(KEY, KEY, 60, keep_entries=False)
    assert await standings(journals, failed) == {SUPERSEDED}
    assert await journals.open(KEY, resumed, 60, False) == (HELD, Head(":new", 1, 1, 4, False))
    assert await journals.hand_over(KEY, KEY, ":new", 60)
    assert not await journals.hand_over(KEY, KEY, ":third", 60)
    assert await journals.append(KEY, resumed, [line("entry"), line("more")]) == (HELD, 2)


# Lifetimes


async def within_a_lifetime(journals, prepare):
    """Return the key for which `prepare(key, ttl)` took less than its `ttl`, which starts short."""
    await journals.head(KEY)  # connecting is slow
    for ttl in (0.25, 2, 15):
        began = time.monotonic()
        await prepare(key := f":{ttl}", ttl)
        if time.monotonic() - began < ttl - 0.01:
            return key
    raise AssertionError("the journal expired before it was prepared")


async def test_a_journal_that_has_expired_leaves_nothing_to_the_next_under_its_key(journals):
    async def end(key, ttl):
        run = await begin(journals, key)
        await journals.append(key, run, [line("entry")])
        await journals.emit(key, run, 0, [b"item"])
        await journals.end(key, key, ttl, keep_entries=True)
        await journals.post(key, line("signal"), SIGNAL, 60)
        await journals.post(key, line("outcome"), OUTCOME, 60)

    key = await within_a_lifetime(journals, end)
    run = RUN._replace(job=key)
    await until_gone(journals, key)
    assert await journals.entries(key, 0) == await journals.items(key, 0) == []
    assert await journals.open(key, run, 60, create=False) == (MISSING, None)
    assert await journals.open(key, run, 60, create=True) == (HELD, Head(key, 0, 0, 0, False))
    assert await journals.append(key, run, [EncodedEntry("entry", b"new")]) == (HELD, 1)
    assert (await journals.entries(key, 0), await journals.items(key, 0)) == ([b"new"], [])


async def test_whatever_prolongs_a_journal_prolongs_its_entries_and_items(journals):
    prolong = {
        ":open": lambda key, run: journals.open(key, run, 60, False),
        ":signal": lambda key, run: journals.post(key, line("b"), SIGNAL, 60),
        ":delay": lambda key, run: journals.suspend(key, run, 1, Suspension("q", b"", 60, ()), 0.1),
        ":end": lambda key, run: journals.end(key, key, 60, keep_entries=True),
        ":hand over": lambda key, run: journals.hand_over(key, key, ":new", 60),
    }

    async def write(stem, way, ttl):
        run = await begin(journals, key := stem + way, ttl)
        await asyncio.gather(
            journals.append(key, run, [line("a")]), journals.emit(key, run, 0, [b"i"])
        )
        if way in prolong:
            await prolong[way](key, run)

    async def write_all(stem, ttl):
        await asyncio.gather(*(write(stem, way, ttl) for way in [*prolong, ":left alone"]))

    stem = await within_a_lifetime(journals, write_all)
    await until_gone(journals, f"{stem}:left alone")
    await let_a_moment_pass(journals)
    for way in prolong:
        assert (await journals.entries(stem + way, 0))[:1] == [b"a"], way
        assert await journals.items(stem + way, 0) == [b"i"], way


async def test_a_signal_never_shortens_a_journals_life(journals):
    await begin(journals)
    await journals.post(KEY, line("a"), SIGNAL._replace(ttl=MOMENT), 60)
    await let_a_moment_pass(journals)
    assert await journals.entries(KEY, 0) == [b"a"]


async def test_a_suspended_message_outlasts_its_journal(journals):
    woken = await suspend(journals, delay=0, ttl=MOMENT)
    await until_gone(journals)
    assert await due(journals) == [woken]
