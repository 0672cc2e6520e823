"""The values that a Celery caller gets."""

import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import kombu.exceptions
import pydantic
import pytest

from tests.support.celery_canvas import outcome, start
from tests.support.celery_sample import OutOfStock

pytestmark = pytest.mark.on("redis")

BOTH_TRANSPORTS = pytest.mark.on("redis", also=["amqp"])


class Colour(enum.Enum):
    RED = "red"


class Customer(pydantic.BaseModel):
    name: str
    tags: set[str]
    _session: str = pydantic.PrivateAttr("private")


@dataclass
class Order:
    _id: int
    customer: Customer
    colour: Colour
    wait: timedelta
    file: Path
    lines: dict[UUID, tuple[int, date]]


@BOTH_TRANSPORTS
@pytest.mark.parametrize("backend", ["redis", "rpc", "database"])
async def test_a_caller_gets_values_and_exceptions_from_each_backend(site, sums, backend, tmp_path):
    urls = {"rpc": "rpc://", "database": f"db+sqlite:///{tmp_path}/results.db"}
    site.settings["result_backend"] = urls.get(backend, site.settings["result_backend"])
    values = [datetime(2030, 1, 2, tzinfo=UTC), Decimal("1.10"), UUID(int=7), b"\xff", b"ok", 2**70]
    values += [{"$": 1}, None, "é"]
    async with site.worker(sums):
        assert await site.get(await site.send("echo", values)) == values
        failed = await site.send("fail", "nails", 3, Decimal(2))
        with pytest.raises(OutOfStock) as caught:
            await site.get(failed)
        assert caught.value.args == ("nails", 3, Decimal(2))
        assert "raise OutOfStock(*args)" in failed.traceback

        chained = await start(site, site.s("add", 1, 2) | site.s("add", 4))
        assert await site.get(chained) == 7
        stopped = await start(site, site.s("fail", "nails") | site.s("add", 4))
        assert repr(await site.get(stopped, propagate=False)) == "OutOfStock('nails')"


async def test_dataclasses_and_models_arrive_as_plain_json(site, app):
    @app.task(name="order")
    async def order() -> Order:
        lines = {UUID(int=1): (2, date(2030, 1, 2))}
        customer = Customer(name="Ada", tags={"new"})
        return Order(5, customer, Colour.RED, timedelta(seconds=90), Path("/a"), lines)

    async with site.worker(app):
        assert await site.get(await site.send("order")) == {
            "_id": 5,
            "customer": {"name": "Ada", "tags": ["new"]},
            "colour": "red",
            "wait": "PT90S",
            "file": "/a",
            "lines": {str(UUID(int=1)): [2, date(2030, 1, 2)]},
        }


async def test_a_result_that_celery_cannot_take_fails_its_caller_and_no_other(site, sums, ran):
    @sums.task(name="grid")
    async def grid():
        return {(1, 2): "x"}

    async with site.worker(sums):
        alone = await site.send("grid")
        chained = await start(site, site.s("grid") | site.s("note"))
        for result in alone, chained:
            state, error = await outcome(site, result)
            assert (state, type(error)) == ("FAILURE", kombu.exceptions.EncodeError)
            assert "keys must be" in str(error)
        assert await site.get(await site.send("note", "after")) == "after"
    assert ran == ["after"]
