import asyncio
import signal

import pytest
from playwright.async_api import expect

from tests.support.browser import PHONE, assert_fits, browsing, confirm, go
from tests.support.waiting import lines, until

pytestmark = [pytest.mark.slow, pytest.mark.libraries]


async def submit(page, opener, *values):
    await page.get_by_role("main").get_by_role("button", name=opener, exact=True).first.click()
    await fill(page, *values)


async def fill(page, *values):
    for field, value in zip(await page.locator("dialog input").all(), values, strict=True):
        await field.fill(value)
    await page.keyboard.press("Enter")


@pytest.mark.on("redis", also=["amqp", "postgres", "sqlite"])
async def test_a_late_dashboard_shows_workers_as_they_are(
    sample, start_worker, log, gate, monkeypatch
):
    def row(name):
        return main.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))

    stuck, leaving = await asyncio.gather(
        start_worker("-c1", "-n", "stuck@h", "-Q", "a", worker_heartbeat_interval=0.2),
        start_worker("-c1", "-n", "leaving@h", "-Q", "b", worker_shutdown_timeout=600),
    )
    blocker = await sample.block_loop.options(queue="a").enqueue(log, gate)
    await sample.hold.options(queue="b").enqueue(log, gate)
    await until(lambda: len(lines(log)) == 2)
    leaving.signal(signal.SIGTERM)

    async with browsing(sample.app, at="#/workers", unauthenticated=True) as page:
        main, dialog = page.get_by_role("main"), page.get_by_role("dialog")
        await expect(row("stuck@h")).to_contain_text(" s by block_loop, at ")
        await expect(row("stuck@h").get_by_role("cell").nth(1)).to_have_text("blocked")
        await expect(row("stuck@h").get_by_role("cell").nth(2)).to_have_text("a")
        await expect(row("leaving@h")).to_contain_text("min more for 1 running task.shutting down")
        await expect(row("leaving@h").get_by_role("cell").nth(2)).to_be_empty()
        await page.set_viewport_size(PHONE)
        await assert_fits(page)

        await main.get_by_role("link", name="leaving@h").click()
        await expect(main).to_contain_text("This worker takes no more tasks")
        await expect(row("hold").first).to_contain_text("Terminate")
        await go(page, "Workers")
        await main.get_by_role("link", name="stuck@h").click()
        opener = main.get_by_role("link", name="Open the job")
        await expect(opener).to_have_attribute("href", f"#/task?id={blocker.id}")

        gate.touch()
        await submit(page, "Resize", "7", "2")
        await expect(main).to_contain_text("Coroutine slots7Pool size2")

        await leaving.exit_status()
        gate.unlink()
        await sample.block_loop.options(queue="a").enqueue(log, gate)
        await until(lambda: len(lines(log)) == 3)
        await expect(main).to_contain_text("What follows is from its last answer")
        monkeypatch.setattr("aqworker.monitor.actions.workers.PATIENCE", 0.2)
        await submit(page, "Resize", "9", "2")
        await expect(dialog).to_contain_text("No answer from stuck@h. The command may still take")
        await page.keyboard.press("Escape")
        gate.touch()
        await expect(main).to_contain_text("Coroutine slots9")

        await go(page, "Workers")
        await expect(row("leaving@h")).to_contain_text("stopped")
        stuck.signal(signal.SIGKILL)
        await expect(main).to_contain_text("1 lost, 1 stopped")


@pytest.mark.on("redis")
async def test_an_operator_tunes_a_worker_and_sees_an_outage(proxy, app, tasks):
    async with (
        app.worker(hostname="w@h") as worker,
        browsing(app, at="#/worker?name=w@h", unauthenticated=True) as page,
    ):
        main, dialog = page.get_by_role("main"), page.get_by_role("dialog")
        await submit(page, "Autoscale", "2", "5")
        await expect(main).to_contain_text("from 2 to 5")
        await submit(page, "Resize", "40")
        await expect(dialog).to_contain_text("is autoscaled")
        await expect(dialog.get_by_label("Coroutine slots")).to_have_value("40")
        await page.keyboard.press("Escape")
        await confirm(page, "Turn off", opener="Turn autoscaling off")
        await expect(main).to_contain_text("Autoscaleoff")
        for opener, *values in (
            ("Resize", "40"),
            ("Add queue", "mail, <b>sms</b>"),
            ("Rate", "9/m"),
            ("Time", "", "1 min"),
        ):
            await submit(page, opener, *values)
            await expect(dialog).to_be_hidden()
        await expect(main).to_contain_text("Coroutine slots40")
        await expect(main).to_contain_text("greet09/m–1 min")  # noqa: RUF001
        await confirm(page, "Stop", opener="Stop taking")
        await until(lambda: worker.parts.queue_consumers.queues == ["mail", "<b>sms</b>"])

        proxy.go_down()
        await expect(away := page.get_by_role("alert").filter(has_text="is away")).to_have_count(1)
        await expect(main.get_by_role("heading", level=1)).to_have_text("w@h running")
        proxy.come_up()
        await expect(away).to_have_count(0)
        await until(app.control.ping)
        await confirm(page, "Shut down")
        await worker.wait()
