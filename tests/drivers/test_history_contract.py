"""How every store lists jobs, and what it keeps beside their records."""

import pytest
from msgspec import Raw

from aqworker.client import following
from aqworker.client import history as kept
from aqworker.client.entries import Holder
from aqworker.client.prepare import pending_record
from aqworker.client.status_writer import StatusUpdate, StatusWriter
from aqworker.config.settings import Settings
from aqworker.drivers import history
from aqworker.drivers.history import Query
from aqworker.drivers.store import Space
from aqworker.formats.message import Message, encode
from aqworker.formats.records import Failure, JobState, record_of
from aqworker.formats.search import Search
from tests.support.waiting import until

pytestmark = pytest.mark.on("sqlite", "redis", "postgres")

LARGE = "x" * 2000


class Jobs:
    """Writes records as senders and workers do."""

    def __init__(self, backend, **settings):
        self.store = backend.store
        self._writer = StatusWriter(backend, Settings(**settings))

    async def enqueue(self, *messages):
        await self._writer.write([StatusUpdate(pending_record(each, "q")) for each in messages])

    async def write(self, state, *messages, error=None, **fields):
        failure = error and Failure("ValueError", error, "a traceback")
        records = [record_of(each, state, failure=failure, queue="q") for each in messages]
        await self._writer.write([StatusUpdate(record, **fields) for record in records])

    async def bury(self, *messages, error="bad", state=JobState.FAILURE, **fields):
        await self.write(state, *messages, error=error, buried_in="q", **fields)

    async def ids(self, *states, search=None, limit=100, **filters):
        query, found, before = Query(states, words=Search(search).words, **filters), [], None
        while True:
            records, before = await self.store.history.scan(query, before, limit)
            assert len(records) <= limit
            found += [record.id for record in records]
            if before is None:
                return found

    async def has_arguments(self, id):
        return await self.store.read(f":{id}", Space.ARGUMENTS) is not None


@pytest.fixture
def make_jobs(make_backend):
    return lambda **settings: Jobs(make_backend(**settings), **settings)


def job(id, sent=1000, *args, task="t", **fields):
    return Message(1, id=id, task=task, sent=sent, args=Raw(encode(args)), **fields)


async def test_each_job_is_listed_once_under_its_state_newest_first(make_jobs):
    jobs = make_jobs()
    states = [state for state in JobState if state is not JobState.UNKNOWN]
    messages = [job(state, 1000 + at) for at, state in enumerate(states)]
    expired, untracked = job("expired", 900), job("untracked", 800, task="é%_")
    await jobs.enqueue(*messages, expired)
    for state, message in zip(states, messages, strict=True):
        await jobs.write(JobState.STARTED, message)
        await jobs.write(state, message)
    await jobs.bury(expired, state=JobState.REVOKED)
    await jobs.bury(untracked, letter_only=True)
    await jobs.enqueue(*messages)  # late, as a sender's confirmation can be

    others = {JobState.REVOKED: ["expired"], JobState.FAILURE: ["untracked"]}
    for state in states:
        assert await jobs.ids(state) == [state, *others.get(state, [])]
    everything = [*reversed(states), "expired", "untracked"]
    assert await jobs.ids() == await jobs.ids(limit=1) == await jobs.ids(queue="q") == everything
    assert await jobs.ids(task="é%_") == ["untracked"]
    assert await jobs.ids(queue="t") == await jobs.ids(JobState.UNKNOWN) == []
    assert await jobs.ids(since=900) == everything[:-1]
    assert await jobs.store.read("untracked") is None
    assert (await kept.read_failed(jobs.store, "untracked")).failure.traceback == "a traceback"


async def test_pages_lose_and_repeat_nothing_among_equal_times_and_odd_ids(make_jobs):
    jobs = make_jobs()
    ids = sorted([*map(str, range(700)), "{é} *", "1\n"], reverse=True)
    await jobs.enqueue(*(job(id, task=f"t{len(id)}") for id in ids))
    await jobs.bury(*(job(id, task=f"t{len(id)}") for id in ids[::2]))
    assert await jobs.ids(limit=97) == await jobs.ids(limit=1000) == ids
    assert await jobs.ids(JobState.FAILURE, search="bad", limit=1000) == ids[::2]
    assert await jobs.ids(task="t1") == [id for id in ids if len(id) == 1]


async def test_a_search_passes_over_failures_that_lack_a_word_or_hide_it(make_jobs):
    jobs = make_jobs()
    await jobs.bury(job("plain", 5, "100% Straße", "a\\b"), job("late", 4, LARGE, 4711))
    await jobs.bury(job("hidden", 3, "swordfish", hidden=True), error="not swordfish")
    await jobs.bury(job("huge", 2, "y" * 50_000))  # which has no search text
    for search, found in {
        "STRASSE 100%": ["plain"],
        "a\\b bad": ["plain"],
        "4711": ["late"],
        **{word: [] for word in ("1_0", "1%e", "swordfish", "traceback", "4711 strasse")},
    }.items():
        assert await jobs.ids(search=search) == [*found, "huge"]


async def test_a_failed_job_is_listed_while_it_has_a_dead_letter_or_a_record(make_jobs):
    brief, lasting = make_jobs(result_expires=0.001), make_jobs()
    await brief.bury(job("old", 2, LARGE, token="ab"))
    await lasting.bury(job("new", 1, LARGE))
    await until(lambda: is_missing(brief.store, "old"))
    assert await brief.ids() == ["old", "new"]
    whole = await kept.with_arguments(brief.store, await kept.read_failed(brief.store, "old"))
    assert (bytes(whole.args), whole.args_size) == (encode([LARGE]), 0)

    await lasting.enqueue(job("old", 3, token="cd"))  # a later job takes the id
    await kept.release(brief.store, [Holder("old", "ab"), Holder("new", "")])
    assert await brief.ids(JobState.FAILURE) == ["new"]
    assert await brief.store.read("ab:old", Space.ARGUMENTS) is None
    assert await brief.has_arguments("new")

    await following.forget(brief.store, [await following.read(brief.store, "new")])
    index = history.IndexQuery(history.Index.FAILED, history.END_OF_TIME, 0, 10, [], [])
    assert (await brief.store.history._walk(index)).marks == []  # so its search text has gone too
    assert not await brief.has_arguments("new")
    assert await kept.read_failed(brief.store, "new") is None


async def is_missing(store, id):
    return await store.read(id) is None


async def test_large_arguments_outlast_a_success_only_within_a_budget(make_jobs, monkeypatch):
    monkeypatch.setattr(history, "ARGUMENTS_BUDGET", 5000)
    jobs = make_jobs()
    messages = {id: job(id, 1, LARGE) for id in ("a", "b", "c", "waits", "fails")}
    await jobs.enqueue(*messages.values(), job("hides", 1, LARGE))
    await jobs.bury(messages["fails"])
    for id in "abbc":
        await jobs.write(JobState.SUCCESS, messages[id])
    # Only the worker knows that this task hides its arguments. A later step has had no record.
    await jobs.write(JobState.SUCCESS, job("hides", 1, LARGE, hidden=True))
    await jobs.write(JobState.STARTED, job("step", 1, LARGE, workflow="w"))

    held = [id for id in [*messages, "hides", "step"] if await jobs.has_arguments(id)]
    assert held == ["b", "c", "waits", "fails", "step"]
    assert LARGE.encode() not in await jobs.store.read("waits")
    assert (await kept.with_arguments(jobs.store, await following.read(jobs.store, "a"))).args_size


async def test_without_history_nothing_is_listed_and_no_arguments_are_stored(make_jobs):
    jobs = make_jobs(history=False)
    await jobs.enqueue(job("small", 1, 4711), job("large", 1, LARGE))
    await jobs.bury(job("large", 1, LARGE), job("untracked"), letter_only=True)
    assert await jobs.ids() == []
    assert not (await following.read(jobs.store, "small")).args
    assert not await jobs.has_arguments("large")


@pytest.mark.on("redis")
async def test_redis_lists_the_successes_that_ended_last(make_jobs):
    jobs = make_jobs(history_successes=2)
    for id, listed in zip("bdeac", ["b", "db", "edb", "ea", "eca"], strict=True):
        await jobs.write(JobState.SUCCESS, job(id, ord(id)))
        assert await jobs.ids() == list(listed)
