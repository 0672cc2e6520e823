"""Jobs that release 0.1 left parked under a Limit. Its own worker wrote v1/parked.*.

Under the limit key "a" it parked the numbers 0 to 119, and then -1 with a higher priority. Under
"b", in another queue, it parked 0 to 4.
"""

import asyncio
import contextlib
import gzip
import sqlite3
from pathlib import Path

import pytest

from aqworker import App, Limit, Queue
from aqworker.flow_control import parked
from tests.support.servers import RedisServer
from tests.support.waiting import until, until_letters

SAMPLES = Path(__file__).parent / "v1"
QUEUES = ["default", "späť"]
IN_ORDER = {"a": [*range(-1, 120)], "b": [*range(5)]}


@pytest.fixture(params=["sqlite", "redis"])
def url(request, tmp_path):
    def unzip(sample, name):
        (tmp_path / name).write_bytes(gzip.decompress((SAMPLES / sample).read_bytes()))

    if request.param == "sqlite":
        unzip("parked.db.gz", "queue.db")
        yield f"sqlite:///{tmp_path}/queue.db"
    else:
        unzip("parked.rdb.gz", "dump.rdb")
        with RedisServer(tmp_path) as server:
            yield server.url


def notes(url, ran=None, limit=Limit(concurrency=1)):  # noqa: B008
    app = App(broker=url, task_queues=[Queue("default", priorities=2), "späť"])

    @app.task(name="note", limit=limit, ignore_result=True)
    async def note(key: str, number: int) -> None:
        ran.setdefault(key, []).append(number)

    return app


async def left_in(app):
    stats = await app.queues.stats(*QUEUES)
    return [each.ready + each.unacked + each.delayed for each in stats.values()]


async def run_all(url, workers=1, **task):
    ran = {}

    async def work():
        async with notes(url, ran, **task) as app, app.worker(queues=QUEUES):

            async def none_is_left():
                return await left_in(app) == [0, 0]

            await until(lambda: sum(map(len, ran.values())) >= 126)
            await until(none_is_left)

    await asyncio.gather(*(work() for _ in range(workers)))
    return ran


@pytest.mark.slow
async def test_workers_that_start_together_run_each_job_once_and_in_order(url):
    assert await run_all(url, workers=3) == IN_ORDER


async def test_they_run_though_their_task_has_lost_its_limit(url):
    ran = await run_all(url, limit=None)
    assert {key: sorted(numbers) for key, numbers in ran.items()} == IN_ORDER


@pytest.mark.slow
async def test_a_move_that_was_cut_short_is_finished_by_the_next_worker(url, monkeypatch):
    async def die(jobs):
        raise ConnectionAbortedError

    async with notes(url) as app:
        with monkeypatch.context() as patch:
            patch.setattr(parked, "LOCK_TTL", 0.3)
            patch.setattr(app.backend().store.parked, "remove", die)
            with pytest.raises(ConnectionAbortedError):
                await parked.move_parked_jobs(app.backend())
        assert (await app.backend().store.waitlists.count("default")).ready > 0
    assert await run_all(url) == IN_ORDER


async def test_a_slow_mover_keeps_others_from_its_page(url, monkeypatch):
    async with notes(url) as slow, notes(url) as quick:
        waitlists = slow.backend().store.waitlists
        put, is_putting, may_put = waitlists.put, asyncio.Event(), asyncio.Event()

        async def put_late(waiters):
            is_putting.set()
            await may_put.wait()
            return await put(waiters)

        monkeypatch.setattr(waitlists, "put", put_late)
        first = asyncio.create_task(parked.move_parked_jobs(slow.backend()))
        await is_putting.wait()
        second = asyncio.create_task(parked.move_parked_jobs(quick.backend()))
        await asyncio.wait([second], timeout=0.2)
        assert await waitlists.queues() == set()
        may_put.set()
        await asyncio.gather(first, second)
        assert [(await waitlists.count(queue)).ready for queue in QUEUES] == [121, 5]


async def test_they_are_counted_and_purged_before_any_worker_has_started(url):
    async with notes(url) as app:
        assert await left_in(app) == [121, 5]
        assert await app.queues.purge("späť") == 5
        assert await left_in(app) == [121, 0]
        assert await app.queues.purge("default") == 121
        assert not await app.backend().store.parked.exist()


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_one_that_cannot_be_read_becomes_a_dead_letter(url, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "queue.db")) as db, db:
        db.execute("DELETE FROM waiters WHERE rowid != (SELECT min(rowid) FROM waiters)")
        db.execute("UPDATE waiters SET payload = ?", [b"inline\nnot a message"])
    async with notes(url) as app, app.worker():
        assert len(await until_letters(app)) == 1


@pytest.mark.parametrize("url", ["redis"], indirect=True)
@pytest.mark.parametrize("key", ["line:note:a", "waiters:default"])
async def test_a_deleted_key_does_not_hold_up_the_other_jobs(url, key):
    async with notes(url) as app:
        await app.backend().store._redis.call("DEL", f"aq:gates:{{all}}:{key}")
        await parked.move_parked_jobs(app.backend())
        assert (await app.backend().store.waitlists.count("späť")).ready == 5
