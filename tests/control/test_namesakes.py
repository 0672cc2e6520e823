"""Workers that were given one name keep their labels, whoever answers."""

import asyncio
import signal

import pytest

from aqworker import State
from aqworker.monitor.actions import workers as actions
from aqworker.monitor.monitor import Monitor
from tests.support.marks import EVERY_BROKER
from tests.support.waiting import until


async def labels(app, **options):
    """Return the label of each worker, by the one queue that it consumes."""
    replies = await app.control.inspect(**{"timeout": 20} | options).active_queues()
    return {queues[0]["name"]: label for label, queues in replies.items()}


def twin(app, queue):
    return app.worker(hostname="w@h", queues=[queue])


@pytest.fixture
def patient(monkeypatch):
    """Wait for a slow namesake. Both waits end as soon as every worker has answered."""
    monkeypatch.setattr("aqworker.control.identity._PATIENCE", 5)
    monkeypatch.setattr("aqworker.control.caller._GRACE", 20)


@EVERY_BROKER
async def test_a_label_outlasts_the_namesakes_and_reaches_one_worker(app, make_app, patient):
    async with twin(app, "a") as first, twin(app, "b") as second, twin(app, "c"):
        before = await labels(app)
        assert (before["a"], len(set(before.values()))) == ("w@h", 3)
        assert await labels(app, destination="w@h") == before
        assert await labels(app, destination=before["b"]) == {"b": before["b"]}
        for worker in (first, second):
            worker.stop()
            await worker.wait()
        assert await labels(make_app()) == {"c": before["c"]}
        gone = await app.control.ping(before["b"], timeout=20)
        assert (gone, gone.missing) == ([], [before["b"]])


@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_events_tell_namesakes_apart_even_if_they_start_together(app, double, patient):
    state, workers = State(), [twin(app, queue) for queue in ("a", "b", "default")]
    async with app.events.subscribe(enable=True) as events:
        await asyncio.gather(*(worker.__aenter__() for worker in workers))
        try:
            job = await double.enqueue(1)
            async for event in events:
                state.event(event)
                if event["type"] == "task-succeeded":
                    break
            named = await labels(app)
            assert state.tasks[job.id].hostname == named["default"]
            await app.control.heartbeat()
            while len(state.workers) < 3:
                state.event(await anext(events))
            assert state.workers.keys() == set(named.values())
        finally:
            await asyncio.gather(*(worker.__aexit__(None) for worker in workers))


@pytest.mark.faults
@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_shutting_a_silent_worker_down_spares_its_namesake(app, start_worker, monkeypatch):
    monkeypatch.setattr("aqworker.monitor.actions.workers.PATIENCE", 0.3)
    monkeypatch.setattr("aqworker.monitor.monitor.POLL_INTERVAL", 0.5)
    frozen = await start_worker("-c1", "-n", "w@h", "-Q", "a", worker_lease=60)
    async with twin(app, "b") as healthy, Monitor(app) as monitor:
        await until(lambda: healthy.parts.identity.label != "w@h")
        before = await labels(app)
        frozen.signal(signal.SIGSTOP)
        expected = {before["a"]: "blocked", before["b"]: "running"}
        await until(lambda: {n.name: n.status for n in monitor.workers.nodes()} == expected)
        with pytest.raises(actions.NotObeyed, match=r"No answer from w@h\. .* still take effect"):
            await actions.command(monitor, "shutdown", {}, before["a"])
        assert not healthy.stopping


@pytest.mark.faults
@pytest.mark.on("redis", also=["postgres"])
async def test_a_worker_that_wakes_up_gets_its_name_back(app, start_worker):
    frozen = await start_worker("-c1", "-n", "w@h", "-Q", "a")
    frozen.signal(signal.SIGSTOP)
    async with twin(app, "b") as later:
        frozen.signal(signal.SIGCONT)
        await until(lambda: later.parts.identity.label != "w@h")
        assert await labels(app) == {"a": "w@h", "b": later.parts.identity.label}
