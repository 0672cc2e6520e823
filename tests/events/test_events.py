import asyncio
import os
import signal
from datetime import UTC, datetime

import pydantic
import pytest

from aqworker import BrokerUnavailable, Camera, InvalidArgument, Reject, Retry, current_job
from aqworker.client.event_publisher import MAX_WAITING_BYTES, EventPublisher
from aqworker.drivers.backend import Backend
from aqworker.events import subscription
from aqworker.runtime.timing import LogicalClock
from tests.support.drivers import Ear
from tests.support.marks import EVERY_BROKER
from tests.support.waiting import lines, until


async def heard(events, type, count=1):
    """Return the events up to the `count`th of a type."""
    seen = []
    async with asyncio.timeout(20):
        while count:
            seen.append(await anext(events))
            count -= seen[-1]["type"] == type
    return seen


def types(events):
    return [event["type"].removeprefix("task-") for event in events if "uuid" in event]


@EVERY_BROKER
async def test_a_task_and_its_worker_tell_their_whole_lives(make_app):
    app = make_app(task_send_sent_event=True)

    @app.task(retry=Retry(2, backoff=0))
    async def flaky(word: str, *, at: datetime) -> list:
        if current_job().attempt == 1:
            raise OSError("not yet")
        return [word]

    async with app.events.subscribe() as events:
        async with app.worker(hostname="w@h", worker_send_task_events=True):
            job = await flaky.enqueue("hi", at=datetime(2030, 1, 1, tzinfo=UTC))
            await job.result(10)
        await app.close()
        seen = await heard(events, "worker-offline")
        if "sent" not in types(seen):
            seen += await heard(events, "task-sent")
    (sent,) = [event for event in seen if event["type"] == "task-sent"]
    seen.remove(sent)
    assert types(seen) == ["received", "started", "retried", "received", "started", "succeeded"]
    assert [event["clock"] for event in seen] == sorted({event["clock"] for event in seen})
    assert {(event["hostname"], event["pid"]) for event in seen} == {("w@h", os.getpid())}
    online, received, _, retried, again, _, succeeded, offline = [
        event for event in seen if event["type"] != "worker-heartbeat"
    ]
    assert (online["type"], online["sw_ident"], offline["processed"]) == (
        "worker-online",
        "aqworker",
        2,
    )
    call = {"uuid": job.id, "name": flaky.name, "args": "('hi',)", "root_id": job.id, "eta": None}
    assert call.items() <= received.items()
    assert (call | {"queue": "default", "routing_key": "default"}).items() <= sent.items()
    assert "datetime(2030, 1, 1" in received["kwargs"]
    assert (retried["exception"], again["retries"]) == ("OSError: not yet", 1)
    assert 'raise OSError("not yet")' in retried["traceback"]
    assert (succeeded["result"], succeeded["runtime"] > 0) == ("['hi']", True)


@pytest.mark.on("redis", also=["postgres"])
async def test_every_way_to_end_has_its_event(app):
    turns = iter([True, False])

    @app.task(ignore_result=True, hide_arguments=True)
    async def act(how: str) -> None:
        if how == "reject":
            raise Reject(requeue=next(turns))
        current_job().progress(1, 2)
        await asyncio.sleep(1 / (how == "hold") * 60)

    async with app.worker(), app.events.subscribe("task-*", enable=True) as events:
        await act.enqueue("reject")
        rejections = await heard(events, "task-rejected", 2)
        assert [each["requeue"] for each in rejections if "requeue" in each] == [True, False]
        assert rejections[0]["args"] == "('<hidden>',)"

        await act.enqueue("fail")
        assert "ZeroDivisionError" in (await heard(events, "task-failed"))[-1]["exception"]

        await act.options(expires=0).enqueue("late")
        expired = (await heard(events, "task-revoked"))[-1]
        assert (expired["expired"], expired["terminated"]) == (True, False)

        job = await act.enqueue("hold")
        assert (await heard(events, "task-progress"))[-1]["progress"] == {"done": 1, "total": 2}
        await job.revoke(terminate=True)
        (stopped,) = await heard(events, "task-revoked")
        assert (stopped["terminated"], stopped["signum"], stopped["expired"]) == (True, None, False)


@pytest.mark.on("redis")
async def test_a_pool_task_names_its_process_and_the_signal(sample, start_worker, log, gate):
    await start_worker("-E", "-c1")
    async with sample.app.events.subscribe(["Task_Started", "task-revoked"]) as events:
        job = await sample.hold_in_pool.enqueue(log, gate)
        (started,) = await heard(events, "task-started")
        assert await until(lambda: lines(log)) == [f"{job.id} {started['pid']}"]
        await job.revoke(terminate=True)
        assert (await heard(events, "task-revoked"))[0]["signum"] == signal.SIGTERM


@pytest.mark.on("redis", also=["postgres"])
async def test_task_events_are_off_until_they_are_enabled(app, double, admin):
    async def run_one():
        await (await double.enqueue(1)).result(10)
        assert await admin.tell("heartbeat") == {"ok": "heartbeat sent"}
        return types(await heard(events, "worker-heartbeat"))

    async with app.worker(worker_heartbeat_interval=600), app.events.subscribe() as events:
        assert await run_one() == []
        assert await admin.tell("enable_events") == {"ok": "task events enabled"}
        assert await admin.tell("enable_events") == {"ok": "task events already enabled"}
        assert await run_one() == ["received", "started", "succeeded"]
        assert await admin.tell("disable_events") == {"ok": "task events disabled"}
        assert await admin.tell("disable_events") == {"ok": "task events already disabled"}
        assert await run_one() == []


@EVERY_BROKER
async def test_task_events_are_on_for_as_long_as_a_monitor_watches(app, double):
    beats = app.events.subscribe("worker-heartbeat")
    async with beats, app.worker(worker_heartbeat_interval=0.05, queues=["other"]):
        async with app.events.subscribe(enable=True) as events:
            await double.options(queue="other").enqueue(1)
            await double.enqueue(2)
            assert (await heard(events, "task-succeeded"))[-1]["result"] == "2"
            async with app.worker():  # it starts later, and its very first task is heard of
                assert (await heard(events, "task-succeeded"))[-1]["result"] == "4"
        while not (await heard(beats, "worker-heartbeat"))[0]["watched"]:
            pass
        async with asyncio.timeout(20):
            while (await heard(beats, "worker-heartbeat"))[0]["watched"]:
                pass


@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_a_monitor_outlasts_an_outage(proxy, app, double):
    worker = app.worker(worker_heartbeat_interval=0.05)
    async with worker, app.events.subscribe("task-succeeded", enable=True) as events:
        proxy.go_down()
        await until(lambda: events.error)
        with pytest.raises(BrokerUnavailable):
            async with app.events.subscribe():
                pass
        worker.parts.presence.watched = False  # as if it had looked while the monitor was away
        worker.parts.presence.enable(False)
        proxy.come_up()
        await until(lambda: worker.parts.presence.watched and not events.error)
        await double.enqueue(21)
        assert (await heard(events, "task-succeeded"))[0]["result"] == "42"


@pytest.mark.on("redis", also=["postgres"])
async def test_events_that_cannot_leave_are_dropped_rather_than_kept(proxy, make_backend):
    event_publisher = EventPublisher(make_backend().broker, "w", LogicalClock())
    for _ in range(20_000):
        event_publisher.send("task-failed", {"traceback": "x" * 1000})
    assert 20_000 - event_publisher.dropped < MAX_WAITING_BYTES / 1000
    proxy.go_down()
    await until(lambda: event_publisher.dropped == 20_000)


@pytest.mark.on("sqlite")
async def test_a_slow_reader_loses_the_oldest_events(app, make_backend, monkeypatch):
    monkeypatch.setattr(subscription, "MAX_WAITING_BYTES", 300_000)
    broker = make_backend().broker
    event_publisher = EventPublisher(broker, "w", LogicalClock())
    async with app.events.subscribe() as events:
        await broker.broadcast([("events", b"garbage"), ("events", b'{"v": 2}')])
        for _ in range(1000):
            event_publisher.send("task-failed", {"traceback": "x" * 1000})
        event_publisher.send("worker-offline", {})
        await until(lambda: events.dropped > 600)
        assert len(await heard(events, "worker-offline")) + events.dropped == 1001


@pytest.mark.on("amqp")
async def test_rabbitmq_keeps_a_bounded_backlog_for_a_listener(app, rabbit_server):
    backend, ear = Backend(app.conf, broadcast_backlog=1000), Ear()
    try:
        backend.broker.subscribe("events", ear)
        await until(lambda: ear.listening)
        await backend.broker.broadcast([("events", b"fits")])
        await until(lambda: ear.heard)
        listed = await asyncio.to_thread(rabbit_server.ctl, "list_queues", "name", "arguments")
    finally:
        await backend.close()
    (ours,) = [line for line in listed.splitlines() if f"{app.conf.namespace}.listener" in line]
    assert '"x-max-length-bytes",1000' in ours


@pytest.mark.on("sqlite")
async def test_a_camera_that_clears_sees_each_event_once(app, double):
    shots = []

    class Tally(Camera):
        clear_after = True

        async def on_shutter(self, state):
            await asyncio.sleep(0.01)
            shots.append([task.uuid for task in state.tasks.values() if task.state == "SUCCESS"])

    camera = Tally(freq="50ms")
    async with app.worker(worker_send_task_events=True):
        recording = asyncio.create_task(app.events.record(camera))
        await until(lambda: shots)
        jobs = [await double.enqueue(number) for number in range(30)]
        await until(lambda: sum(map(len, shots)) >= 30)
        recording.cancel()
        await asyncio.wait([recording])
    assert sorted(id for shot in shots for id in shot) == sorted(job.id for job in jobs)
    assert (camera.state.event_count, camera.state.tasks) == (0, {})


@pytest.mark.on("sqlite")
def test_an_unknown_type_is_refused(app):
    with pytest.raises(InvalidArgument, match="Did you mean 'task-failed'"):
        app.events.subscribe(["task-failure"])


class ApiKey(pydantic.SecretStr):
    pass


@pytest.mark.on("sqlite")
async def test_secret_types_are_in_no_event(make_app):
    app = make_app(task_send_sent_event=True)

    @app.task(name="rotate")
    async def rotate(key: ApiKey) -> list[ApiKey]:
        return [key]

    async with app.worker(), app.events.subscribe(enable=True) as events:
        await rotate.enqueue(ApiKey("hunter2"))
        await make_app().send("rotate", ["hunter2"])
        seen = await heard(events, "task-succeeded", 2)
        if "sent" not in types(seen):
            seen += await heard(events, "task-sent")
    assert "hunter2" not in repr(seen)
