import contextlib

import pytest

from aqworker import TaskRevoked
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.terminal import TerminalMonitor
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@contextlib.asynccontextmanager
async def terminal(app):
    async with Monitor(app) as monitor, TerminalMonitor(monitor).run_test(size=(140, 40)) as pilot:
        yield pilot


async def shows(pilot, *texts):
    def screen():
        pilot.app.draw()
        drawn = "\n".join(strip.text for strip in pilot.app.screen._compositor.render_strips())
        return all(text in drawn for text in texts) and drawn

    return await until(screen)


async def test_tasks_are_listed_found_and_shown_as_text(app, tasks):
    tasks.welcome.add("friend")
    async with terminal(app) as pilot:
        await shows(pilot, "No task yet", "none is running", "default")
        async with app.worker(hostname="w1@host"):
            await tasks.greet.enqueue("[bold]foe[/] \x1b[2J")
            await shows(pilot, "w1@host", "online", "FAILURE")
            await tasks.greet.enqueue("friend")
            await shows(pilot, "SUCCESS", "result   'hello friend'")
            await pilot.press("/", *"FOE")
            drawn = await shows(pilot, "unwelcome: [bold]foe[/] \\u001b[2J", "raise ValueError")
    assert "friend" not in drawn
    assert "\x1b" not in drawn


@pytest.mark.on("redis", also=["postgres"])
async def test_keys_limit_revoke_and_shut_down(app, tasks, admin):
    async def is_limited():
        return "hold [rate_limit=9/m]" in await admin.ask("registered")

    async with app.worker() as worker:
        job = await tasks.hold.enqueue()
        await until(lambda: admin.ask("active"))
        async with terminal(app) as pilot:  # it never heard the start
            await shows(pilot, "STARTED", "3 of 4 nearly there")
            await pilot.press("l", *"x", "enter")
            await shows(pilot, "hold")
            assert "hold" in await admin.ask("registered")
            await pilot.press("l", *"9/m", "enter")
            await until(is_limited)

            await pilot.press("s", "n", "t", "y")
            with pytest.raises(TaskRevoked):
                await job.result(10)
            await shows(pilot, "REVOKED")
            assert not worker.stopping
            await pilot.press("s", "y")
            await worker.wait()


@pytest.mark.on("redis", also=["postgres"])
async def test_a_notice_shows_while_the_broker_is_away(proxy, app):
    async with terminal(app) as pilot:
        assert "away" not in await shows(pilot, "default")
        proxy.go_down()
        await shows(pilot, "The broker is away")
