"""A worker that stops gives Celery what it has not started, and warns of the rest."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from aqworker import JobState
from aqworker.integrations.celery import CeleryBridge
from aqworker.integrations.celery.intake import hand_back
from tests.support.celery_queues import depth, send_many, until_depth
from tests.support.waiting import until, until_letters, until_state


@pytest.fixture(autouse=True)
def plenty_of_time(app, monkeypatch):
    """The hand-back gives up after a few seconds, which a busy machine can take."""
    app.conf.update(broker_connection_timeout=30)
    monkeypatch.setattr(hand_back, "_FETCH_TIMEOUT", 20)


@pytest.mark.on("redis", also=["sqlite", "postgres", "amqp+store"])
async def test_a_worker_that_stops_hands_back_what_it_has_not_started(app, site, hold, ran, opened):
    @app.task(name="echo")
    async def echo(value):
        return value

    site.settings["broker_transport_options"] = {"confirm_publish": True}  # as quorum queues need
    value = [datetime(2030, 1, 2, tzinfo=UTC), Decimal("1.50"), b"\xff", {"$": 2**70}]
    await site.send("hold", 0)
    result = await site.call((site.s("echo", value) | site.s("echo")).delay)

    async with site.worker(app, worker_coroutines=1) as worker:
        await until(lambda: ran)
        await stop_while_held(worker, 1, opened)

    await until_depth(site, 1)
    assert (await app.queues.stats("celery.celery"))["celery.celery"].ready == 0
    await until_state(app.job(result.parent.id), JobState.UNKNOWN)  # when its record has expired
    async with site.worker(app):
        assert await site.get(result) == value


async def stop_while_held(worker, reserved, opened):
    """Begin a shutdown, and let the one running task end once the others have been released."""
    await until(lambda: len(worker.parts.held_runs.reserved()) == reserved)
    worker.stop()
    await until(lambda: not worker.parts.held_runs.reserved())
    opened.set()


@pytest.mark.on("redis")
async def test_a_hand_back_that_runs_out_of_time_begins_no_more_pages(
    app, site, hold, opened, monkeypatch, caplog
):
    """A page that is cut short would be in both queues."""
    monkeypatch.setattr(hand_back, "_PAGE", 1)
    monkeypatch.setattr(hand_back.HandBack, "_has_time", lambda _, left=[False, True]: left.pop())
    await send_many(site, "hold", range(4))

    async with site.worker(app, worker_coroutines=1, worker_prefetch_multiplier=4) as worker:
        await stop_while_held(worker, 3, opened)

    assert await depth(site) == 1
    assert "still has tasks (2)" in caplog.text


@pytest.mark.on("redis")
async def test_a_replayed_dead_letter_is_not_handed_back(app, site, hold, ran, opened):
    await site.send("hold")

    async with site.worker(app, worker_coroutines=1) as worker:
        [letter] = await until_letters(app)
        await site.send("hold", 0)
        await until(lambda: ran)
        await app.dead_letters.replay(letter.key)
        await stop_while_held(worker, 1, opened)

    assert await depth(site) == 0
    assert (await app.queues.stats("celery.celery"))["celery.celery"].ready == 1


@pytest.mark.on("redis", also=["amqp"])
async def test_a_worker_that_stops_warns_of_the_delayed_tasks_that_it_leaves(
    app, site, echo, caplog
):
    async with site.worker(app):
        await site.send("echo", 1, countdown=3600)
        assert await site.get(await site.send("echo", 2)) == 2
    async with app.worker(queues=["celery.celery"], bridges=[CeleryBridge(site.make_app(), [])]):
        pass

    assert caplog.text.count("'celery.celery' still has tasks (1)") == 2
