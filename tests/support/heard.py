"""Tasks that log, print and fail, each declared for every executor. scene.py runs them."""

import asyncio
import contextvars
import logging
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from aqworker import App, Retry, current_job

app = App("heard")
logger = logging.getLogger("shop")
request = contextvars.ContextVar("request", default="none")


@dataclass
class Order:
    number: int
    lock: object = None


class Declined(Exception):
    """Like many exceptions, this one cannot be pickled and read back."""

    def __init__(self, *, code):
        super().__init__(f"the bank said {code}")


def everywhere(function=None, **options):
    if function is None:
        return lambda function: everywhere(function, **options)

    async def on_loop(text: str) -> None:
        function(text)

    app.task(on_loop, name=f"{function.__name__}_loop", **options)
    for executor in ("thread", "process"):
        app.task(function, name=f"{function.__name__}_{executor}", executor=executor, **options)
    return function


@everywhere
def speak(text: str) -> None:
    request.set(f"request-{text}")
    try:
        raise KeyError(text)
    except KeyError:
        extra = {"order": Order(7, contextvars.copy_context())}
        logger.exception("said %s to %s", text, Order(8), extra=extra)


@everywhere(retry=Retry(2, backoff=0))
def fail(text: str) -> None:
    request.set(f"request-{text}")
    try:
        {}["card"]
    except KeyError as error:
        raise Declined(code=current_job().attempt) from error


@everywhere(hide_arguments=True)
def fail_in_secret(text: str) -> None:
    try:
        int(text)
    except ValueError as error:
        raise PermissionError(f"{text} is wrong") from error


@app.task(name="overrun_process", time_limit=0.2)
def overrun(text: str) -> None:
    print(f"printed {text}")
    time.sleep(60)


@app.task(name="overrun_loop", time_limit=0.2)
async def overrun_on_loop(text: str) -> None:
    print(f"printed {text}")
    await asyncio.sleep(60)


@app.task(name="crash_process")
def crash(text: str) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


@app.task(name="exit_on_signal_process")
def exit_on_signal(text: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("asked to"))
    Path(text).touch()
    time.sleep(60)
