"""Celery's `app.control`, as an admin script uses it."""

import kombu
import pytest

from aqworker.integrations.celery.control import listener
from tests.support.celery_tools import PATIENCE, ask_one

pytestmark = [pytest.mark.libraries, pytest.mark.on("redis", also=["amqp"])]


async def test_control_changes_the_worker(app, site, echo, caplog, monkeypatch):
    monkeypatch.setattr(listener, "_CHANGE_WAIT", PATIENCE)
    celery_app = site.make_app(worker_pool_restarts=True)
    async with site.worker(app, celery_app=celery_app, worker_concurrency=2) as worker:
        control = site.app.control

        async def reply(method, *args, **kwargs):
            options = {"reply": True, "limit": 1, "timeout": PATIENCE}
            (by_node,) = await site.call(method, *args, **kwargs, **options)
            return by_node[worker.hostname]

        assert "ok" in await reply(control.rate_limit, "echo", "200/m", comment="ignored")
        assert "ok" in await reply(control.time_limit, "echo", soft=5, hard=10)
        asked = ["rate_limit", "soft_time_limit", "time_limit"]
        assert await ask_one(site, "registered", taskinfoitems=asked) == [
            "echo [rate_limit=200/m soft_time_limit=5.0 time_limit=10.0]"
        ]
        assert await reply(control.rate_limit, "echo", None) == {
            "ok": "rate limit disabled successfully"
        }
        assert await reply(control.rate_limit, "nope", "1/s") == {"error": "unknown task"}
        assert await reply(control.time_limit, "nope", soft=1) == {"error": "unknown task"}
        assert "rate_limit" in (await reply(control.rate_limit, "echo", "fast"))["error"]
        assert "task_name" in (await ask_one(site, "rate_limit"))["error"]

        assert await reply(control.pool_grow, 3) == {"ok": "pool will grow"}
        assert await reply(control.pool_shrink) == {"ok": "pool will shrink"}
        assert (await ask_one(site, "stats"))["pool"]["max-concurrency"] == 4
        assert await reply(control.autoscale, 9, 2) == {"ok": "autoscale now max=9 min=2"}
        assert await ask_one(site, "autoscale", max=7) == {"ok": "autoscale now max=7 min=2"}
        assert await reply(control.pool_restart) == {"ok": "reload started"}
        assert await reply(control.heartbeat) is None

        # Commands without replies take effect in the order in which they were sent.
        await site.call(control.add_consumer, "brief")
        await site.call(control.cancel_consumer, "brief")
        await site.call(control.cancel_consumer, "celery")
        added = await reply(control.add_consumer, "mail", "post", routing_key="letters")
        assert added == {"ok": "add consumer mail"}
        (queue,) = await ask_one(site, "active_queues")
        assert (queue["name"], queue["exchange"]["name"]) == ("mail", "post")
        assert queue["routing_key"] == "letters"
        producer = site.make_app(
            task_queues=[kombu.Queue("mail", kombu.Exchange("post"), "letters")]
        )
        sent = await site.call(producer.send_task, "echo", ["hi"], queue="mail")
        assert await site.get(sent) == "hi"

        assert await reply(control.shutdown) == {"ok": "shutting down"}
        await worker.wait()
    assert not [record for record in caplog.records if record.exc_info]
