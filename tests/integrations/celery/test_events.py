"""Celery's events, as its own receiver and `State` take them."""

import os

import pytest

from aqworker import Reject, Retry
from aqworker.integrations.celery import events
from tests.support.celery_tools import Monitor, ask_one, until_answers
from tests.support.proxy import Proxy
from tests.support.waiting import until

pytestmark = [pytest.mark.libraries, pytest.mark.on("redis", also=["amqp"])]

COMMON = {"type", "hostname", "timestamp", "clock", "pid", "utcoffset", "local_received"}


def own_fields(event):
    assert event.keys() >= COMMON
    return {name: value for name, value in event.items() if name not in COMMON | {"uuid"}}


async def test_events_have_celerys_shapes(app, site, echo):
    @app.task(name="flaky", retry=Retry(attempts=2, backoff=0))
    async def flaky():
        raise KeyError("again")

    @app.task(name="reject")
    async def reject():
        raise Reject("no")

    @app.task(name="login", hide_arguments=True)
    async def login(password):
        raise ValueError(f"wrong password {password}")

    celery_app = site.make_app(worker_send_task_events=True)
    async with Monitor(site) as monitor:
        async with site.worker(app, hostname="ours@test", celery_app=celery_app):
            online = await monitor.hears("worker-online")
            done = await site.send("echo", [1, "a"])
            failed = await site.send("flaky")
            rejected = await site.send("reject")
            secret = await site.send("login", "hunter2")
            unknown = await site.send("nope")
            expired = await site.send("echo", 1, headers={"expires": "2020-01-01T00:00:00+00:00"})
            delayed = await site.send("echo", 2, countdown=3600)
            native = await echo.enqueue("native")
            for type, each in {
                "task-succeeded": [done, native],
                "task-failed": [failed, secret, unknown],
                "task-rejected": [rejected],
                "task-revoked": [expired],
                "task-received": [delayed],
            }.items():
                for result in each:
                    await monitor.hears(type, result.id)
            await ask_one(site, "heartbeat")
            await monitor.hears("worker-heartbeat")
            assert monitor.state.workers["ours@test"].sw_ident == "aqworker"
        await monitor.hears("worker-offline")

    vitals = {"freq", "active", "processed", "loadavg", "sw_ident", "sw_ver", "sw_sys"}
    assert own_fields(online).keys() == vitals
    assert online["pid"] == os.getpid()
    assert monitor.story(done.id) == ["task-received", "task-started", "task-succeeded"]
    assert own_fields(monitor.of("task-received", done.id)[0]) == {
        "name": "echo",
        "args": "([1, 'a'],)",
        "kwargs": "{}",
        "retries": 0,
        "eta": None,
        "expires": None,
        "root_id": done.id,
        "parent_id": None,
    }
    tasks = monitor.state.tasks
    assert (tasks[done.id].state, tasks[done.id].result) == ("SUCCESS", "[1, 'a']")
    assert tasks[done.id].runtime >= 0
    assert monitor.of("task-retried", failed.id)[0]["exception"] == "KeyError('again')"
    assert (tasks[failed.id].state, tasks[failed.id].retries) == ("FAILURE", 1)
    assert 'raise KeyError("again")' in tasks[failed.id].traceback
    assert tasks[unknown.id].exception == "NotRegistered('nope')"
    assert own_fields(monitor.of("task-rejected")[0]) == {"requeue": False}
    revoked = own_fields(monitor.of("task-revoked", expired.id)[0])
    assert revoked == {"terminated": False, "signum": None, "expired": True}
    assert tasks[delayed.id].eta is not None
    assert tasks[native.id].name == "echo"
    assert "hunter2" not in repr(monitor.events)
    clocks = [each["clock"] for each in monitor.events if each["hostname"] == "ours@test"]
    assert clocks == sorted(set(clocks))


@pytest.mark.on("redis")
async def test_task_events_are_sent_only_while_they_are_enabled(app, site, echo):
    async def run():
        await site.get(result := await site.send("echo", 1))
        return result.id

    async with Monitor(site) as monitor:
        async with site.worker(app):
            before = await run()
            assert await ask_one(site, "enable_events") == {"ok": "task events enabled"}
            assert await ask_one(site, "enable_events") == {"ok": "task events already enabled"}
            during = await run()
            assert await ask_one(site, "disable_events") == {"ok": "task events disabled"}
            after = await run()
        await monitor.hears("worker-offline")
        assert [len(monitor.story(each)) for each in (before, during, after)] == [0, 3, 0]

        async with site.worker(app, worker_send_task_events=True):
            await monitor.hears("task-succeeded", await run())


@pytest.mark.faults
async def test_the_worker_outlasts_an_outage_of_celerys_broker(app, site, echo, monkeypatch):
    monkeypatch.setattr(events, "MAX_WAITING", 10)
    async with Proxy(site.settings["broker_url"]) as proxy, Monitor(site) as monitor:
        celery_app = site.make_app(broker_url=proxy.url, worker_send_task_events=True)
        async with site.worker(app, celery_app=celery_app) as worker:
            await monitor.hears("worker-online")
            proxy.go_down()
            jobs = [await echo.enqueue(n) for n in range(50)]
            assert [await job.result(timeout=20) for job in jobs] == list(range(50))
            proxy.come_up()

            await until_answers(site, worker.hostname)
            beats = len(monitor.of("worker-heartbeat"))
            await until(lambda: len(monitor.of("worker-heartbeat")) > beats)  # it has reconnected
            await site.get(after := await site.send("echo", 1))
            await monitor.hears("task-succeeded", after.id)
            assert sum(len(monitor.story(job.id)) for job in jobs) < 3 * len(jobs)

            proxy.go_down()
            worker.stop()
            await worker.wait()
