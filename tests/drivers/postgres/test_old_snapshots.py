import pytest

from tests.support.waiting import until


@pytest.mark.on("postgres")
async def test_a_worker_names_the_session_that_holds_an_old_snapshot(app, db, caplog, monkeypatch):
    monkeypatch.setattr("aqworker.drivers.postgres.old_snapshots._INTERVAL", 0.01)
    monkeypatch.setattr("aqworker.drivers.postgres.old_snapshots._OLD_AFTER", 0.2)
    async with db.transaction(isolation="repeatable_read"):
        pid = await db.fetchval("SELECT pg_backend_pid()")
        async with app.worker():
            await until(lambda: "has held a snapshot" in caplog.text)
    assert f"process {pid} " in caplog.text
