import dataclasses

import pytest
from celery.worker.control import Panel, inspect_command

from tests.support.celery_tools import ask_one

pytestmark = [pytest.mark.libraries, pytest.mark.on("redis", also=["amqp"])]


@pytest.mark.on("redis")
async def test_custom_commands_of_both_apps_are_obeyed(app, site, echo, monkeypatch):
    @dataclasses.dataclass
    class Cache:
        size: int
        url: str

    @app.inspect_command
    async def cache(worker, scale: int = 1) -> Cache:
        return Cache(scale * 2, "redis://me:hunter2@cache/0")

    monkeypatch.setattr(Panel, "data", dict(Panel.data))
    monkeypatch.setattr(Panel, "meta", dict(Panel.meta))

    @inspect_command()
    def whoami(state, greeting="hello"):
        return f"{greeting} {state.hostname} of {state.app.main}"

    @inspect_command()
    def prefetch(state):
        return state.consumer.qos.value

    async with site.worker(app, hostname="ours@test"):
        assert "inspect_command" in (await ask_one(site, "prefetch"))["error"]
        assert await ask_one(site, "cache", scale=4) == {"size": 8, "url": "redis://me:***@cache/0"}
        assert "scale" in (await ask_one(site, "cache", scale="big"))["error"]
        assert await ask_one(site, "whoami", greeting="hi") == "hi ours@test of proj"
        assert await ask_one(site, "resize", coroutines=7) == {"ok": "resized to coroutines=7"}
        assert "'stats'" in (await ask_one(site, "stat"))["error"]
        assert "unknown command" in (await ask_one(site, "_pause", queue="default"))["error"]
