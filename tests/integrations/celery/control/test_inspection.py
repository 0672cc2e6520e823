"""`app.control.inspect()`, as an admin script uses it."""

import asyncio
import json
import os

import pytest

from aqworker.integrations.celery.control import inspection
from tests.support.celery_tools import PATIENCE, ask_one, until_listed

pytestmark = [pytest.mark.libraries, pytest.mark.on("redis", also=["amqp"])]


@pytest.fixture
def release(app):
    """The task `hold` runs until this is set."""
    event = asyncio.Event()

    @app.task(name="hold")
    async def hold(*values, **named):
        await event.wait()

    return event


async def test_inspect_shows_tasks_and_queues_as_celery_does(app, site, release, monkeypatch):
    monkeypatch.setattr(inspection, "_SEARCH_TIME", PATIENCE)

    @app.task(name="login", hide_arguments=True, rate_limit="10/m")
    async def login(password): ...

    async with site.worker(app, hostname="ours@test", worker_concurrency=1):
        try:
            delayed = await site.send("login", "hunter2", countdown=3600)
            (scheduled,) = await until_listed(site, "scheduled", 1)
            running = await site.send("hold", 1, kwargs={"b": "x"}, priority=3)
            (active,) = await until_listed(site, "active", 1)
            waiting = await site.send("hold", 2, shadow="other")
            (reserved,) = await until_listed(site, "reserved", 1)
            inspect = site.app.control.inspect(["ours@test"], timeout=PATIENCE)
            found = await site.call(inspect.query_task, running.id, waiting.id, delayed.id, "nope")
            (safe,) = (await site.call(inspect.active, safe=True))["ours@test"]
            stats = await ask_one(site, "stats")
        finally:
            release.set()
        assert await site.call(inspect.ping) == {"ours@test": {"ok": "pong"}}
        assert await ask_one(site, "registered") == ["hold", "login [rate_limit=10/m]"]
        assert await ask_one(site, "dump_tasks", taskinfoitems=["nope"]) == ["hold", "login"]
        assert await ask_one(site, "active_queues") == [
            site.app.amqp.queues["celery"].as_dict(recurse=True)
        ]
        assert (await ask_one(site, "clock"))["clock"] > int(stats["clock"]) > 0

    assert active.pop("time_start") > 0
    assert active == {
        "id": running.id,
        "name": "hold",
        "type": "hold",
        "args": [1],
        "kwargs": {"b": "x"},
        "hostname": "ours@test",
        "acknowledged": False,
        "worker_pid": os.getpid(),
        "delivery_info": {
            "exchange": "",
            "routing_key": "celery",
            "priority": 3,
            "redelivered": False,
        },
    }
    assert (safe["args"], safe["kwargs"]) == ("(1,)", "{'b': 'x'}")
    assert (reserved["id"], reserved["name"], reserved["type"]) == (waiting.id, "other", "hold")
    assert scheduled["request"]["id"] == delayed.id
    assert scheduled["eta"].endswith("+00:00")
    assert "hunter2" not in json.dumps([scheduled, found])
    states = {id: state for id, (state, _) in found["ours@test"].items()}
    assert states == {running.id: "active", waiting.id: "reserved", delayed.id: "scheduled"}
    assert stats["total"] == {"hold": 1}
    assert stats["broker"]["virtual_host"] == site.settings["broker_url"].rpartition("/")[2]
