"""Tasks that follow the script of a `Call`, and note each start and end in the ledger.

A task's value names everything that went into it, so a result that went astray shows at the end.
"""

import asyncio
import contextlib
import functools
import os
import pickle
import secrets
import time
from pathlib import Path
from typing import Any

from aqworker import (
    App,
    Debounce,
    Limit,
    RateLimited,
    Reject,
    Retry,
    TaskFailed,
    TaskRevoked,
    current_job,
    group,
)
from tests.support.model import scripts as s
from tests.support.model.endings import FAILED, REVOKED, TIMED_OUT, value_of
from tests.support.model.ledger import Ledger

app = App("model")
_RETRY = Retry(attempts=s.ATTEMPTS, on=ConnectionError, backoff=0.01)
_LIMIT = Limit(concurrency=s.PERMITS, name="shared")
_FAILURES = {"fails once": 1, "fails twice": 2, "always fails": s.ATTEMPTS}


@app.task(retry=_RETRY)
async def on_loop(previous: Any, folder: str, name: str) -> str:
    return await _follow(previous, folder, name)


@app.task(retry=_RETRY, limit=_LIMIT)
async def on_loop_limited(previous: Any, folder: str, name: str) -> str:
    return await _follow(previous, folder, name)


@app.task(retry=_RETRY)
def in_pool(previous: Any, folder: str, name: str) -> str:
    return _follow_in_pool(previous, folder, name)


@app.task(retry=_RETRY, limit=_LIMIT)
def in_pool_limited(previous: Any, folder: str, name: str) -> str:
    return _follow_in_pool(previous, folder, name)


def save(scenario, folder):
    Path(folder, "calls").write_bytes(pickle.dumps(scenario.calls))


def mend(folder):
    Path(folder, "mended").touch()


def build(work, folder):
    """Return the aqworker `Work` for a script."""
    match work:
        case s.Call():
            return _task_of(work).call(None, folder, work.name)
        case s.Group():
            members = [build(each, folder) for each in work.parts]
            return group(members, return_exceptions=work.return_exceptions)
    chain = build(work.parts[0], folder)
    for part in work.parts[1:]:
        if isinstance(part, s.Call):
            chain = chain.then(_task_of(part), folder, part.name)
        else:
            chain = chain.then(build(part, folder))
    return chain.on_error(build(work.on_error, folder)) if work.on_error else chain


def plain(result):
    """Return a result in the model's terms."""
    if isinstance(result, list):
        return tuple(map(plain, result))
    if isinstance(result, TaskFailed):  # a parent may fail from its child's revocation
        return REVOKED if "Revoked" in str(result) else FAILED
    return result


def _task_of(call):
    tasks = (in_pool, in_pool_limited) if call.in_pool else (on_loop, on_loop_limited)
    names = ("queue", "limit_key", "ordered_by", "fair_by", "unique", "countdown")
    options = {name: value for name in names if (value := getattr(call, name))}
    if call.debounce:
        options["debounce"] = Debounce(call.debounce, wait=0.03)
    return tasks[call.limit_key is not None].options(**options)


@functools.lru_cache(1)
def _calls(folder):
    return pickle.loads(Path(folder, "calls").read_bytes())


async def _follow(previous, folder, name):
    call = _calls(folder)[name]
    with _noted(call, folder) as ledger:
        got = [await _do(op, call, folder, ledger) for op in call.body]
        if call.nap:
            await asyncio.sleep(call.nap)
        _make_trouble(call, folder, ledger)
        return value_of(call, plain(previous), got)


def _follow_in_pool(previous, folder, name):
    call = _calls(folder)[name]
    with _noted(call, folder) as ledger:
        time.sleep(call.nap)
        _make_trouble(call, folder, ledger)
        return value_of(call, plain(previous), [])


@contextlib.contextmanager
def _noted(call, folder):
    job, ledger, how = current_job(), Ledger(folder, secrets.token_hex(8)), "returned"
    ledger.note("start", call.name, job.attempt)
    try:
        yield ledger
    except BaseException as error:
        how = _how(error, job)
        raise
    finally:
        ledger.note("end", call.name, how)


def _how(error, job):
    match error:
        case asyncio.CancelledError():
            return "suspended" if job.is_suspending else "cancelled"
        case ConnectionError():
            return "failed" if job.attempt == s.ATTEMPTS else "retried"
        case RateLimited() | Reject(requeue=True):
            return "put back"
        case Reject() | TaskFailed() | TaskRevoked():
            return "failed"
    return repr(error)


async def _do(op, call, folder, ledger):
    job = current_job()

    def effect():
        ledger.note("effect", call.name, [op.name, token := secrets.token_hex(4)])
        return token

    async def enqueue():
        ledger.note("enqueue", call.name, op.work.name)
        return (await build(op.work, folder).enqueue()).id

    match op:
        case s.Step():
            ledger.note("stored", call.name, [op.name, await job.step(op.name, effect)])
        case s.Sleep():
            await job.sleep(op.name, 0.03)
        case s.WaitFor():
            try:
                return await job.wait_for(op.name, str, timeout=0.03 if op.times_out else None)
            except TimeoutError:
                return TIMED_OUT
        case s.Run():
            return plain(await job.run(op.name, build(op.work, folder)))
        case s.Await():
            try:
                return await app.job(await job.step(op.name, enqueue)).result()
            except TaskFailed:
                return FAILED
    return None


def _make_trouble(call, folder, ledger):
    if call.trouble in s.FATAL and Path(folder, "mended").exists():
        return
    match call.trouble:
        case trouble if current_job().attempt <= _FAILURES.get(trouble, 0):
            raise ConnectionError(call.name)
        case "rejects":
            raise Reject(call.name)
        case "requeues once" if _is_first(call, folder):
            raise Reject(requeue=True)
        case "is rate limited once" if _is_first(call, folder):
            raise RateLimited(0.02)
        case "crashes once" if not _is_first(call, folder):
            pass
        case "crashes once" | "always crashes":
            ledger.note("end", call.name, "crashed")
            os._exit(1)


def _is_first(call, folder):
    with contextlib.suppress(FileExistsError):
        Path(folder, f"troubled-{call.name}").touch(exist_ok=False)
        return True
    return False
