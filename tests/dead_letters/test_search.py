"""Searching dead letters, and acting on all that match."""

import time

import pytest

from aqworker import InvalidArgument
from tests.support.letters import bury, letter
from tests.support.marks import EVERY_BROKER
from tests.support.memory import MB, memory_under
from tests.support.waiting import until_stats

pytestmark = pytest.mark.slow


def ids(letters):
    return [each.id for each in letters]


@EVERY_BROKER
async def test_pages_reach_every_letter_of_every_queue_from_either_end(app, broker, monkeypatch):
    app.task(name="other", queue="other")(lambda: None)
    monkeypatch.setattr(f"{type(broker).__module__}.PAGE", 3, raising=False)
    now, names = time.time(), [f"job-{n}" for n in range(11)]
    for n in [1, 0, *range(2, 10), 10]:  # workers' clocks differ
        await bury(broker, letter(names[n], died=now + n), queue="other" if n % 3 else "default")
    search = app.dead_letters.search

    for order, newest_first in (names, False), (names[::-1], True):
        pages = [await search(limit=4, newest_first=newest_first)]
        while after := pages[-1].next:
            pages.append(await search(limit=4, after=after, newest_first=newest_first))
        assert [ids(page.letters) for page in pages] == [order[:4], order[4:8], order[8:]]
        assert [page.previous for page in pages] == [None, "", pages[0].next]
        assert {page.matched for page in pages} == {11}

    await app.dead_letters.discard(*(each.key for each in pages[0].letters))
    rest = await search(limit=4, after=pages[0].next)
    assert (rest.letters, rest.offset) == (pages[1].letters, 0)


@pytest.mark.on("sqlite")
async def test_filters_see_whole_arguments_and_no_secret(app, broker):
    secret = {"$": "object", "secret": True, "class": "pydantic:SecretStr", "v": "swordfish"}
    await bury(
        broker,
        *(letter(f"big-{n}", ["x" * MB, f"Ärger-{n}"], error=f"order {n}") for n in range(20)),
        letter("hidden", ["hunter-two"], task="login", error="hunter-two is wrong", hidden=True),
        letter("secret", [secret, "y" * MB], task="pay", error="swordfish is wrong"),
        b"garbage",
    )
    with memory_under(20 * MB):
        found = await app.dead_letters.search()
    assert [(group.task, group.error, group.count) for group in found.groups[:3]] == [
        ("job", "ValueError: order …", 20),
        ("pay", "ValueError: <hidden> is wrong", 1),
        ("login", "ValueError: <hidden> is wrong", 1),
    ]
    assert found.letters[0].redacted().failure.message == "<hidden> is wrong"

    async def matches(**filters):
        return ids(await app.dead_letters.list(**filters))

    assert await matches(search=" äRGER-17 order ") == ["big-17"]
    assert await matches(error="IS wrong", task="login") == ["hidden"]
    assert await matches(error="ValueError", task="pay") == ["secret"]
    assert len(await matches(search="Undecodable")) == 1
    assert await matches(group=found.groups[1].id) == ["secret"]
    for word in "hunter", "sword":
        assert await matches(search=word) == await matches(error=word) == []
    for mistake in {"tsak": "job"}, {"task": " "}, {"search": 7}:
        with pytest.raises(InvalidArgument):
            await app.dead_letters.discard_all(**mistake)


@pytest.mark.on("redis", "amqp", also=["sqlite", "postgres", "amqp+store"])
async def test_a_bulk_action_spares_letters_that_arrived_after_the_search(app, broker):
    await bury(broker, *(letter(f"job-{n}", task="ab"[n % 2]) for n in range(6)))
    seen = await app.dead_letters.search()
    await bury(broker, letter("late", task="a"), letter("slow-clock", task="a", died=1))

    assert len(await app.dead_letters.replay_all(task="a", as_of=seen.as_of)) == 3
    assert await app.dead_letters.discard_all(as_of=seen.as_of) == 3
    await until_stats(app, ready=3, dead=2)
    await app.dead_letters.discard("slow-clock")
    assert await app.dead_letters.discard_all(as_of=seen.as_of) == 0


@pytest.mark.on("sqlite", also=["redis", "postgres", "amqp+store"])
async def test_a_job_with_no_result_leaves_the_history_with_its_letter(app):
    @app.task(name="doomed", ignore_result=True)
    async def doomed(payload: str) -> None:
        raise ValueError

    async with app.worker():
        replayed, discarded = [await doomed.enqueue("") for _ in range(2)]
        cleared = await doomed.enqueue("x" * 300_000)
        await until_stats(app, dead=3)
    assert len(await app.jobs.list(state="failure")) == 3
    await app.dead_letters.replay(replayed.id)
    await app.dead_letters.discard(discarded.id)
    assert ids(await app.jobs.list(state="failure")) == [cleared.id]
    await app.dead_letters.discard_all()
    assert await app.jobs.list(state="failure") == []


@pytest.mark.on("sqlite")
async def test_discarding_all_releases_the_history_of_a_large_job_with_a_chosen_id(
    app, broker, monkeypatch
):
    released = []

    async def release(_, jobs):
        released.extend(jobs)

    monkeypatch.setattr("aqworker.client.history.release", release)
    await bury(broker, letter("nightly", ["x" * MB], token="a" * 32))
    assert await app.dead_letters.discard_all() == 1
    assert released == [("nightly", "a" * 32)]
