"""Under a harness, saved schedules tick as declared ones do."""

from datetime import UTC, datetime

import pytest
from sqlalchemy.orm import Session

from aqworker import App, InvalidArgument
from tests.support.libraries import engine_for
from tests.support.servers import free_port


@pytest.fixture
def aqworker_app():
    return App(broker=f"redis://127.0.0.1:{free_port()}")


@pytest.fixture
def app(harness):
    return harness.app


async def test_they_tick_in_order_with_declared_ones_and_tasks_can_change_them(app, harness):
    seen = []

    @app.task
    async def note(name: str) -> None:
        seen.append(f"{name} {datetime.now(UTC):%d %H}")
        if name == "trial":
            await app.schedules.delete("trial")
            await app.schedules.save("paid", note.call("paid"), cron="0 5 * * *")

    await harness.advance(datetime(2041, 1, 1, 1, tzinfo=UTC))
    app.schedule("nightly", note.call("nightly"), cron="0 3 * * *")
    await app.schedules.save("trial", note.call("trial"), cron="0 11 * * *", tz="Asia/Tokyo")
    await harness.advance("2 days")
    assert seen == ["trial 01 02", "nightly 01 03", "paid 01 05", "nightly 02 03", "paid 02 05"]
    (paid,) = await app.schedules.list()
    assert (paid.last.day, paid.next.day) == (2, 3)


async def test_they_can_be_skipped_or_chosen(app, harness, note, ran):
    await app.schedules.save("pulse", note.call("pulse"), every="1s")
    await app.schedules.save("daily", note.call("daily"), every="1 day")
    await harness.advance("3 days", schedules=False)
    await harness.advance("2 days", schedules=["daily"])
    assert ran == ["daily", "daily"]
    with pytest.raises(InvalidArgument, match="Did you mean 'daily'"):
        await harness.advance("1 day", schedules="dialy")


def test_only_a_committed_one_ticks(app, harness, note, ran, tmp_path):
    with Session(engine_for(f"sqlite:///{tmp_path}/shop.db", "pysqlite")) as session:
        for name, end in (("dropped", session.rollback), ("kept", session.commit)):
            session.begin()
            app.schedules.save_sync(name, note.call(name), every="1 day", transaction=session)
            assert app.schedules.list_sync() == []
            end()
    harness.advance_sync("1 day")
    assert ran == ["kept"]
