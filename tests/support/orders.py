"""The incident that the monitors are tried on: an order that failed before anyone was watching."""

from aqworker import Retry, current_job
from tests.support.waiting import until_letters


async def fail_order(app):
    """Fail a job twice, with a worker that has gone by the end. Its id is late in the payload."""

    @app.task(name="shop.billing.charge", retry=Retry(attempts=2, backoff=0))
    async def charge(order: dict) -> None:
        if current_job().attempt == 1:
            raise TimeoutError("the bank is slow")
        raise ValueError("the card is declined")

    lines = [{"sku": f"sku-{n}", "note": "gift wrap " * 5} for n in range(100)]
    async with app.worker(hostname="night@shift"):
        job = await charge.enqueue({"lines": lines, "id": "order-4711"})
        await until_letters(app)
    return job
