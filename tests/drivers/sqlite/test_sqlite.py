import asyncio
import contextlib
import fcntl
import gzip
import sqlite3

import pytest

from aqworker import App, EnqueueFailed, ImproperlyConfigured
from aqworker.drivers.journals import EncodedEntry, JournalWriter
from tests.support.processes import ROOT


async def connect(path):
    async with App(broker=f"sqlite:///{path}"):
        pass


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


async def test_with_no_url_there_is_one_warning_that_names_the_file(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    app = App()
    for _ in range(2):
        async with app:
            await app.send("anything")
    path = tmp_path / ".aqworker" / "queue.db"
    assert [str(path) in record.message for record in caplog.records] == [True]
    assert execute(path, "SELECT count(*) FROM messages") == [(2,)]


async def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("not a database\n" * 100)
    with pytest.raises(ImproperlyConfigured, match="not a database"):
        await connect(path)
    assert path.read_text() == "not a database\n" * 100


async def test_another_programs_database_is_refused(tmp_path):
    execute(tmp_path / "shop.db", "CREATE TABLE messages (text)")
    with pytest.raises(ImproperlyConfigured, match="another program's database"):
        await connect(tmp_path / "shop.db")


async def test_a_file_from_a_later_release_is_refused(tmp_path):
    await connect(tmp_path / "q.db")
    execute(tmp_path / "q.db", "PRAGMA user_version = 2")
    with pytest.raises(ImproperlyConfigured, match="format version 2"):
        await connect(tmp_path / "q.db")


async def test_a_released_file_gains_tables_and_stays_open_to_its_release(tmp_path):
    path = tmp_path / "q.db"
    path.write_bytes(gzip.decompress((ROOT / "tests/formats/v1/queue.db.gz").read_bytes()))
    layout = """
        SELECT name, sql FROM sqlite_master WHERE name != 'jobs'
        UNION SELECT name, type || "notnull" || pk FROM pragma_table_info('jobs')
    """
    before = set(execute(path, layout))
    await asyncio.gather(*[connect(path) for _ in range(8)])
    assert before < set(execute(path, layout))
    columns = "ns, id, token, step, final, expires, body"  # that release names the ones it writes
    execute(path, f"INSERT INTO jobs ({columns}) VALUES ('aq', 'old', '', 2, 1, 1.0, x'00')")
    assert execute(path, "PRAGMA user_version") == [(1,)]
    assert execute(path, "SELECT * FROM journals") == []
    assert execute(path, "SELECT * FROM keyed_lines") == []


async def test_a_locked_file_fails_an_enqueue_in_time_and_the_next_one_works(tmp_path):
    async with App(broker=f"sqlite:///{tmp_path}/q.db", broker_connection_timeout=0.1) as app:
        with (tmp_path / "q.db-lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with pytest.raises(EnqueueFailed, match=r"locked.*not enqueued"):
                await app.send("anything")
        await app.send("anything")
        assert (await app.queues.stats())["default"].ready == 1


async def test_expired_rows_are_deleted(tmp_path):
    path = tmp_path / "q.db"
    await connect(path)
    execute(path, "INSERT INTO jobs VALUES ('aq', 'old', '', 2, 1, 1.0, x'00', NULL, NULL)")
    execute(path, "INSERT INTO dead VALUES (1, 'aq', 'default', 1.0, x'00')")
    execute(path, "INSERT INTO broadcasts VALUES (1, 'aq:news', 1.0, x'00')")
    async with App(broker=f"sqlite:///{path}") as app:
        job = await app.send("anything")
    assert execute(path, "SELECT id FROM jobs") == [(job.id,)]
    assert execute(path, "SELECT id FROM dead UNION SELECT id FROM broadcasts") == []


async def test_an_expired_journal_is_deleted_with_its_lines_a_part_at_a_time(tmp_path):
    path = tmp_path / "q.db"
    async with App(broker=f"sqlite:///{path}") as app:
        journals = app.backend().store.journals
        for key, length in [("old", 2500), ("live", 1)]:
            await journals.open(key, holder := JournalWriter(key, 0, 0, "run"), 60, create=True)
            await journals.append(key, holder, [EncodedEntry(str(n), b"") for n in range(length)])
    execute(path, "UPDATE journals SET expires = 1 WHERE key = 'old'")
    async with App(broker=f"sqlite:///{path}") as app:
        for left in (501, 1):
            await app.backend().store.revoke({"anything": 60})
            assert execute(path, "SELECT count(*) FROM journal_lines") == [(left,)]
    assert execute(path, "SELECT key FROM journals") == [("live",)]


async def test_a_deleted_file_is_made_again_and_no_old_receipt_touches_it(tmp_path):
    app = App(broker=f"sqlite:///{tmp_path}/data/q.db", worker_coroutines=1)
    started, gate = asyncio.Event(), asyncio.Event()

    @app.task
    async def hold(name: str) -> str:
        started.set()
        await gate.wait()
        return name

    async with app, app.worker(worker_prefetch_multiplier=1):
        await hold.enqueue("old")
        await started.wait()
        (tmp_path / "data").rename(tmp_path / "gone")
        job = await hold.enqueue("new")
        gate.set()
        assert await job.result(20) == "new"
    assert (job.id,) in execute(tmp_path / "data/q.db", "SELECT id FROM jobs")


def test_the_default_file_does_not_follow_the_working_directory(tmp_path, monkeypatch):
    app = App()
    before = app.conf.broker
    monkeypatch.chdir(tmp_path)
    assert app.conf.broker == before
