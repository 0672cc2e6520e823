"""The app that left the stored deployments in v1_additions/ behind."""

from decimal import Decimal
from pathlib import Path

from aqworker import App, Limit, current_job, group

SAMPLES = Path(__file__).parents[1] / "v1_additions"
QUEUES = ["default", "billing", "idle"]


def make_shop(ran, is_mended=True, **settings):
    """Tasks and steps add to `ran` as they run."""
    app = App("shop", task_queues=QUEUES, **settings)
    app.conf._spreads.append(lambda conf, queue: 1)  # as django.tasks does, for the low lanes

    @app.task(name="note")
    async def note(label: str) -> str:
        ran.append(label)
        return label

    @app.task(name="fragile")
    async def fragile(label: str) -> str:
        if not is_mended:
            raise LookupError(f"no such customer: {label}")
        return await note(f"mended {label}")

    async def charge() -> Decimal:
        ran.append("charge")
        return Decimal("9.90")

    async def check_stock() -> None:
        ran.append("check stock")
        raise KeyError("sku-1")

    @app.task(name="order")
    async def order() -> list:
        job = current_job()
        price = await job.step("charge", charge)
        await job.emit(price)
        try:
            await job.step("check stock", check_stock)
        except KeyError as error:
            (missing,) = error.args
        packed = await job.run("pack", group(note.call("box 1"), note.call("box 2")))
        await job.emit("packed")
        parcel = await job.wait_for("shipped", str)
        await job.emit(parcel)
        return [price, missing, packed, parcel]

    @app.task(name="nap")
    async def nap(duration: str) -> str:
        await current_job().sleep("nap", duration)
        return "awake"

    @app.task(name="listen")
    async def listen(before: str) -> str:
        return await current_job().wait_for("go", str)

    if app.conf.store:
        app.task(note.function, name="limited", limit=Limit(concurrency=1, rate="50/s", name="api"))
    return app
