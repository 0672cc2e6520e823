import asyncio

import pytest
from playwright.async_api import expect

from aqworker.dead_letters import bulk
from tests.support.browser import MARKUP, PHONE, assert_fits, browsing, confirm
from tests.support.letters import bury, letter
from tests.support.waiting import until, until_stats

pytestmark = [pytest.mark.slow, pytest.mark.libraries]


@pytest.mark.on("redis", also=["amqp", "postgres"])
async def test_an_incident_is_searched_replayed_by_group_and_discarded(app):
    paid, is_mended = [], False

    @app.task(name="shop.charge")
    async def charge(order: int, basket: list[str]) -> None:
        if not is_mended:
            raise ValueError(f"order {order} declined" if order < 200 else f"no stock {MARKUP}")
        paid.append(order)

    @app.task(name="shop.login", hide_arguments=True)
    async def login(password: str) -> None:
        raise PermissionError(f"{password} is wrong")

    calls = [charge.call(n, ["pad" * (9000 if n == 7 else 300), f"sku-{n}!"]) for n in range(290)]
    async with app.worker():
        await app.enqueue_many([*calls, *(login.call("swordfish") for _ in range(10))])
        await until_stats(app, dead=300)
        is_mended = True
        async with browsing(app, at="#/dead", unauthenticated=True) as page:
            main, search = page.get_by_role("main"), page.get_by_label("Search")
            groups, rows = (
                page.locator(f".dead-{name} tbody tr") for name in ("groups", "letters")
            )
            await expect(main).to_contain_text("1 to 50 of 300 dead letters")
            await expect(groups).to_contain_text(["order … declined", MARKUP, "<hidden> is wrong"])
            await page.get_by_role("link", name="Older").click()
            await expect(main).to_contain_text("51 to 100 of 300")

            await search.fill("swordfish")
            await expect(main).to_contain_text("No dead letter matches")
            await search.fill("SKU-7!")
            await expect(rows).to_have_count(1)
            await rows.get_by_role("link").click()
            await expect(page.locator(".dead-value")).to_contain_text("padpad', 'sku-7!']]")
            await expect(page.locator("pre")).to_contain_text("raise ValueError")

            await page.get_by_role("link", name="Clear the filters").click()
            await expect(groups).to_have_count(3)
            await groups.first.get_by_role("button", name="Replay").click()
            await expect(page.get_by_role("dialog")).to_contain_text("Replay 200 dead letters?")
            yes = page.get_by_role("dialog").get_by_role("button", name="Replay")
            await yes.evaluate("button => { button.click(); button.click() }")
            await expect(main).to_contain_text("Replayed 200 dead letters")
            await expect(main).to_contain_text("1 to 50 of 100 dead letters")

            await page.set_viewport_size(PHONE)
            await page.get_by_label("Select the page").check()
            await rows.first.get_by_role("checkbox").uncheck()
            await assert_fits(page)
            await confirm(page, "Discard", "Discard 49 selected")
            await expect(main).to_contain_text("1 to 50 of 51 dead letters")

            await rows.first.get_by_role("checkbox").check()  # which holds the list still
            for dead in (52, 53):  # a reading that was under way may still count the first
                await login.enqueue("swordfish")
                await until_stats(app, dead=dead)
            await expect(main).to_contain_text("and now there are 53")
        await until(lambda: len(paid) >= 200)
    assert sorted(paid) == [*range(200)]


@pytest.mark.on("redis")
async def test_a_replay_survives_a_reload_and_can_be_stopped_and_continued(
    app, broker, monkeypatch
):
    batches, send = asyncio.Semaphore(1), bulk._send

    async def send_when_let(*args):
        await batches.acquire()
        return await send(*args)

    monkeypatch.setattr("aqworker.drivers.redis.broker.broker.PAGE", 2)
    monkeypatch.setattr(bulk, "_send", send_when_let)
    await bury(broker, *(letter(f"job-{number}") for number in range(8)), b"garbage")
    async with browsing(app, at="#/dead", unauthenticated=True) as page:
        action = page.locator(".dead-action")
        try:
            await confirm(page, "Replay", "Replay all 9")
            await expect(action).to_contain_text("Replaying: 2 of 9")
            await bury(broker, letter("late"))
            await page.reload()
            await expect(action).to_contain_text("Replaying: 2 of 9")
            await action.get_by_role("button", name="Stop").click()
            await expect(action).to_contain_text("Stopped after 2 of 9")
        finally:
            for _ in range(100):
                batches.release()
        await action.get_by_role("button", name="Continue").click()
        await expect(action).to_contain_text("Replayed")
        await expect(action).to_contain_text("1 dead letter could not be replayed")
        await until_stats(app, dead=2)  # the earlier requests each finish a batch
    assert [each.task and each.id for each in await app.dead_letters.list()] == [None, "late"]
