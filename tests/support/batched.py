"""Batch tasks for tests that need real processes. Each writes its batches to a file."""

import asyncio
import json
import os
import time
from pathlib import Path

from aqworker import App, current_job

app = App("batched")


def _begin(words: list[str]) -> None:
    with Path(os.environ["DIARY"]).open("a") as file:
        file.write(f"{json.dumps(words)}\n")
    assert [job.args[0] for job in current_job().batch] == words
    if "exit" in words:
        os._exit(3)
    if "raise" in words:
        raise ValueError("a bad word")


def _is_held(words: list[str]) -> bool:
    return "hang" in words or ("hold" in words and not Path(f"{os.environ['DIARY']}.go").exists())


def _results(words: list[str]) -> list[str | Exception]:
    return [KeyError(word) if word == "return" else word.upper() for word in words]


@app.batch_task(name="on_loop", size=6, wait="1m")
async def on_loop(words: list[str]) -> list[str | Exception]:
    _begin(words)
    while _is_held(words):
        await asyncio.sleep(0.01)
    return _results(words)


def shout(words: list[str]) -> list[str | Exception]:
    _begin(words)
    while _is_held(words):
        time.sleep(0.01)
    return _results(words)


in_pool = app.batch_task(shout, name="in_pool", size=6, wait="1m")
in_thread = app.batch_task(shout, name="in_thread", size=6, wait="1m", executor="thread")
timed = app.batch_task(shout, name="timed", size=3, wait="1m", time_limit=1)


@app.batch_task(name="count", size=200, wait="1m")
def count(numbers: list[int]) -> list[int]:
    return [len(numbers)] * len(numbers)
