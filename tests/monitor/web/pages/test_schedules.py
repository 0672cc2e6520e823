import asyncio
import re

import pytest
from playwright.async_api import expect

from tests.support.browser import MARKUP, PHONE, assert_fits, browsing, confirm
from tests.support.waiting import until_stats

pytestmark = [pytest.mark.slow, pytest.mark.libraries]


@pytest.mark.on("redis", also=["postgres", "amqp+store"])
async def test_an_operator_is_warned_finds_a_schedule_and_runs_it(app, tasks):
    app.schedule("leap", tasks.greet.call("day"), cron="0 9 29 2 *", tz="Asia/Tokyo")
    names = [MARKUP, *(f"tenant-{number:03}" for number in range(110))]
    await asyncio.gather(
        *(app.schedules.save(name, tasks.hold.call(), cron="0 0 29 2 *") for name in names)
    )
    async with browsing(app, at="#/schedules", unauthenticated=True) as page:
        main = page.get_by_role("main")
        leap = main.get_by_role("row").filter(has_text="leap")
        await expect(main.get_by_role("alert")).to_contain_text("No scheduler is running")
        await expect(leap).to_contain_text(
            re.compile(r"29 Feb 20\d\d, 09:00:00 Asia/Tokyowill not")
        )
        await expect(main).to_contain_text(MARKUP)

        await confirm(page, "Run", opener="Run now")
        await expect(leap.get_by_role("link")).to_have_attribute(
            "href", re.compile(r"task\?id=\w+")
        )
        await until_stats(app, ready=1)

        await expect(main).to_contain_text("1 to 100 of 112 schedules")
        await main.get_by_role("link", name="Next").click()
        await expect(main).to_contain_text("101 to 112 of 112 schedules")
        await expect(main).to_contain_text("tenant-109")
        async with app.scheduler():
            await main.get_by_role("searchbox").fill("LEAP")
            await expect(leap).to_contain_text(re.compile(r"Asia/Tokyoin [\d.,]+ \w+"))
            await expect(main.get_by_role("row")).to_have_count(2)
            await expect(main.get_by_role("alert")).to_have_count(0)
            await page.set_viewport_size(PHONE)
            await assert_fits(page)
