import contextlib
import re

import pytest

from aqworker import TaskRevoked
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.terminal import TerminalMonitor
from tests.support.marks import ANY_STORE
from tests.support.orders import fail_order
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@contextlib.asynccontextmanager
async def terminal(app):
    async with Monitor(app) as monitor, TerminalMonitor(monitor).run_test(size=(180, 40)) as pilot:
        yield pilot


def drawn(pilot):
    return "\n".join(strip.text for strip in pilot.app.screen._compositor.render_strips())


async def shows(pilot, *texts):
    def screen():
        now = drawn(pilot)
        return all(text in now for text in texts) and now

    return await until(screen)


async def test_tasks_are_listed_found_and_shown_as_text(app, tasks):
    tasks.welcome.add("friend")
    async with terminal(app) as pilot:
        await shows(pilot, "No task yet", "none is running", "default")
        async with app.worker(hostname="w1@host"):
            await tasks.greet.enqueue("[bold]foe[/] \x1b[2J")
            await shows(pilot, "w1@host             running", "FAILURE")
            await tasks.greet.enqueue("friend")
            await shows(pilot, "SUCCESS", "result   'hello friend'")
            await pilot.press("/", *"FOE")
            screen = await shows(pilot, "unwelcome: [bold]foe[/] \\u001b[2J", "raise ValueError")
    assert "friend" not in screen
    assert "\x1b" not in screen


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
            await shows(pilot, "stopped")


@pytest.mark.on("redis", also=["postgres"])
async def test_a_notice_shows_while_the_broker_is_away(proxy, app):
    async with terminal(app) as pilot:
        assert "away" not in await shows(pilot, "default")
        proxy.go_down()
        await shows(pilot, "The broker is away")


@pytest.mark.on("sqlite")
async def test_a_waiting_job_shows_its_signal_as_text(app, tasks):
    async with terminal(app) as pilot, app.worker():
        await tasks.listen.enqueue("[bold]paid")
        await pilot.press(*"fff")
        await shows(pilot, "Suspended tasks", "WAITING", "awaits   the signal '[bold]paid' until")


@ANY_STORE
async def test_a_key_pauses_and_resumes_the_selected_queue(app, echo):
    async with app.worker(queues=["[b]old"]), terminal(app) as pilot:
        await shows(pilot, "running  ", "[b]old", "default")
        await pilot.press("p", "y")
        await shows(pilot, "paused: [b]old", "[b]old (paused)")
        job = await echo.options(queue="[b]old").enqueue(1)
        await until(lambda: re.search(r"\[b]old +1 .* 1 +0 ", drawn(pilot)))  # held back
        await pilot.press("p", "y")
        assert await job.result(20) == 1


@pytest.mark.on("sqlite", also=["redis", "postgres", "amqp"])
async def test_a_failure_from_before_it_started_is_found_by_the_end_of_its_payload(app):
    await fail_order(app)
    async with terminal(app) as pilot:
        await pilot.press("f", "/", *"ORDER-4711")
        await shows(pilot, "Failed tasks", "FAILURE", "attempt 1: TimeoutError: the bank is slow")
        await until(lambda: "'id': 'order-4711'" in str(pilot.app.query_one("#detail").content))
