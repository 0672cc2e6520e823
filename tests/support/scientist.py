"""A program with Django's and numpy's values and a codec of its own. Run it to check them."""

import asyncio
import signal
from collections import defaultdict
from dataclasses import dataclass
from uuid import uuid4

import django
import numpy as np
import numpy.typing as npt
import pytest
from django.conf import settings
from django.http import QueryDict
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy, override

from aqworker import App, InvalidArgument, group, register_codec

register_codec(
    np.ndarray,
    encode=lambda array: {"dtype": str(array.dtype), "items": array.tolist()},
    decode=lambda data: np.array(data["items"], data["dtype"]),
)
app = App("scientist")


@dataclass
class Charge:
    amounts: npt.NDArray[np.int64]

    def __post_init__(self):
        self.key = uuid4().hex


@app.task
def double(array: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    return array * 2


@app.task(executor="thread")
def means(arrays: list[npt.NDArray[np.int64]]) -> dict[int, float]:
    return defaultdict(float, {array.sum(): array.mean() for array in arrays})


@app.task
def key_of(charge: Charge) -> str:
    return mark_safe(charge.key)


@app.task
async def describe(text: str, form: dict[str, str]) -> list[str]:
    return [type(text).__name__, text, *form.values()]


async def main():
    settings.configure()
    django.setup()
    async with app, app.worker(worker_concurrency=1):
        doubled = await double.options(id="doubled").enqueue(np.arange(3))
        np.testing.assert_array_equal(await doubled.result(30), np.array([0, 2, 4]), strict=True)

        both = group(double.call(np.arange(n)).then(double) for n in (2, 3)).then(means)
        assert repr(await (await both.enqueue()).result(30)) == "{4: 2.0, 12: 4.0}"

        charge = Charge(np.arange(2))
        key = await (await key_of.enqueue(charge)).result(30)
        assert (type(key), key) == (str, charge.key)

        form = QueryDict("a=1&a=2")
        with override("de"):
            job = await describe.enqueue(gettext_lazy("Monday"), {key: form[key] for key in form})
        assert await job.result(30) == ["str", "Montag", "2"]
        job = await app.send(describe.name, [mark_safe("<b>"), {}])
        assert await job.result(30) == ["str", "<b>"]
        with pytest.raises(InvalidArgument, match=r"QueryDict.*several values for one key"):
            describe.call("", form)

        (reply,) = await app.control.terminate("x", signal=signal.SIGTERM, reply=True, timeout=30)
        assert all("ok" in body for body in reply.values()), reply


if __name__ == "__main__":
    asyncio.run(main())
