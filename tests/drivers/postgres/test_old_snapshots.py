import pytest

from tests.support.waiting import until

pytestmark = pytest.mark.on("postgres")


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr("aqworker.drivers.postgres.old_snapshots._INTERVAL", 0.01)
    monkeypatch.setattr("aqworker.drivers.postgres.old_snapshots._OLD_AFTER", 0.2)


async def test_a_worker_names_the_session_that_holds_an_old_snapshot(app, db, caplog):
    async with db.transaction(isolation="repeatable_read"):
        pid = await db.fetchval("SELECT pg_backend_pid()")
        async with app.worker():
            await until(lambda: "vacuum cannot remove" in caplog.text)
    assert f"process {pid} " in caplog.text


async def test_an_idle_writer_is_named_and_not_those_who_inherit_its_id(app, db, connect, caplog):
    writer = await connect()
    async with writer.transaction(), db.transaction(isolation="repeatable_read"):
        await writer.execute("SELECT pg_current_xact_id()")
        pid = await writer.fetchval("SELECT pg_backend_pid()")
        await writer.execute("SELECT")  # which ends the portal of that query, and its snapshot
        await db.execute("SELECT")
        async with app.worker():
            await until(lambda: "vacuum cannot remove" in caplog.text)
    assert f"process {pid} " in caplog.text
