"""Both checkers flag each line that is marked wrong, and no other. The example is clean."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

TYPED = """
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar
from aqworker import App, CurrentJob, Job, JobStatus, Middleware, StepFailure, TaskSet, group
from aqworker import TaskFailed, register_codec
app = App()

@app.task
async def fetch(url: str) -> bytes: return b""
@app.task(queue="cpu")
def crunch(x: int) -> float: return 0
@app.task
def scale(page: bytes, by: int = 1) -> int: return 0
@app.task
async def total(parts: list[float]) -> str: return ""
@app.task
async def alert(failure: StepFailure) -> None: ...

@app.resource
async def client() -> AsyncIterator[bytes]: yield b""
@app.resource(where="pool")
def model() -> Iterator[float]: yield 0

async def schedules() -> None:
    await app.schedules.save("a", fetch.call("url"), cron="@daily", tz="Asia/Tokyo")
    await app.schedules.save("a", fetch, every=1)  # wrong
    names: list[str] = [each.name for each in await app.schedules.list()]

async def calling_celery() -> None:
    from celery import Celery, shared_task
    from aqworker.integrations.celery import CeleryClient
    @shared_task
    def tax(amount: int) -> float: return 0
    remote = CeleryClient(Celery()).task(tax)
    due: float = await (await remote.options(countdown="5m").enqueue(1)).result()
    text: str = remote.enqueue_sync(1).result_sync()  # wrong
    await remote.enqueue("1")  # wrong
    remote.options(unique="key")  # wrong

def resources() -> None:
    both: tuple[bytes, float] = client.get(), model.get()
    text: str = client.get()  # wrong
    model.replaced("")  # wrong
    app.task(retyr=None)  # wrong

P = ParamSpec("P")
R = TypeVar("R")
def with_db(function: Callable[Concatenate[bytes, P], R]) -> Callable[P, R]:
    return lambda *args, **kwargs: function(b"", *args, **kwargs)

billing = TaskSet()
app.include(billing)
@billing.task(supplied=["db"], aliases=["old"])
@with_db
def charge(db: bytes, order: int) -> str: return ""
@billing.resource(queues=["ml"])
def weights() -> Iterator[int]: yield 0
halve = app.task(partial(scale.function, by=2), name="halve")

class Money:
    def __init__(self, cents: int) -> None: self.cents = cents
register_codec(Money, encode=lambda money: money.cents, decode=Money)
register_codec(Money, encode=str.upper, decode=Money)  # wrong

class Audit(Middleware):
    def around_run(self, job: CurrentJob) -> Generator[None, Any, None]:
        result = yield
        last: bool = job.is_last_attempt and job.args[0] == job.kwargs["x"] == result

def view() -> None:
    job = charge.enqueue_sync(1)
    text: str = job.result_sync(timeout="5s")
    status: JobStatus = job.status_sync()
    job.revoke_sync(terminate=True)
    job.forget_sync()
    jobs: list[Job[float]] = app.enqueue_many_sync(crunch.call(x) for x in [1])
    parts: list[float] = group(crunch.call(1)).enqueue_sync().result_sync()
    app.send_sync("elsewhere", [weights.get() + 1], countdown=1).result_sync()
    number: int = job.result_sync()  # wrong
    charge.enqueue_sync(b"", 1)  # wrong
    app.send_sync("elsewhere", countdwon=1)  # wrong
    app.include(app)  # wrong

async def flows() -> None:
    chain = fetch.call("a").then(scale, by=2).then(crunch.options(countdown=1)).on_error(alert)
    number: float = await (await chain.enqueue()).result()
    parts: list[float] = await (await group([chain, crunch.call(1)]).enqueue()).result()
    text: Job[str] = await group(crunch.call(x) for x in [1]).then(total).enqueue()
    fetch.call("a").then(crunch)  # wrong
    fetch.call("a").then(scale, by="2")  # wrong
    group([fetch.call("a")]).then(total)  # wrong
    fetch.call("a").on_error(total)  # wrong
    page: Job[bytes] = await chain.enqueue()  # wrong

async def ready_work() -> None:
    first = fetch.call("a")
    number: Job[float] = await first.then(crunch.call(1)).on_error(crunch.call(2)).enqueue()
    size: Job[int] = await crunch.call(1).then(first.then(scale)).enqueue()
    parts: Job[list[float]] = await first.then(group(crunch.call(1), crunch.call(2))).enqueue()
    text: Job[str] = await first.then(group([crunch.call(1)])).then(total).enqueue()
    first.then(crunch.call(1), 2)  # wrong
    first.then(crunch.call(1)).then(scale)  # wrong
    first.on_error(group([first]))  # wrong
    size = await first.then(group([first])).enqueue()  # wrong

@app.task
async def tally(parts: list[float | TaskFailed]) -> str: return ""

async def failures_as_results(flag: bool) -> None:
    some = group([crunch.call(1)], return_exceptions=True)
    parts: list[float | TaskFailed] = await (await some.enqueue()).result()
    text: Job[str] = await some.then(tally).enqueue()
    group(crunch.call(1), crunch.call(2), return_exceptions=flag).then(tally)
    group([crunch.call(1)], return_exceptions=False).then(total)
    some.then(total)  # wrong
    numbers: list[float] = await (await some.enqueue()).result()  # wrong

async def transactions(session: object) -> None:
    page: Job[bytes] = await fetch.options(transaction=session).enqueue("a")
    once = crunch.call(1).options(transaction=session, unique=1, unique_for="7d")
    jobs: list[Job[float]] = await app.enqueue_many([once], transaction=session)
    chain = fetch.call("a").then(scale).options(transaction=session)
    number: Job[float] = await chain.then(crunch).enqueue()
    parts = group([crunch.call(1)]).options(transaction=session)
    text: Job[str] = parts.then(total).enqueue_sync()
    app.send_sync("elsewhere", transaction=session)
    await fetch.options(transaction=session).enqueue(1)  # wrong
    fetch.options(transactoin=session)  # wrong
    chain.options(countdown=1)  # wrong
    chain.then(total)  # wrong
    page = await parts.enqueue()  # wrong

@app.batch_task(size=500, wait="5s")
async def record(events: list[Money]) -> None: ...
@app.batch_task(size=500, wait=5, queue="cpu")
def measure(pages: list[bytes]) -> list[int]: return []
@billing.batch_task(size=500, wait=5)
async def parse(texts: list[str]) -> list[float | Exception]: return []
@app.batch_task(size=500, wait=5)
def check(texts: list[str]) -> list[bytes | ValueError]: return []
@app.batch_task(size=500, wait=5)
async def unhex(texts: Sequence[str]) -> list[bytes]: return []

async def batches() -> None:
    nothing: Job[None] = await record.options(countdown=1).enqueue(Money(1))
    size: Job[int] = await fetch.call("a").then(measure).enqueue()
    number: float = await (await parse.enqueue("1")).result()
    pages: list[Job[bytes | ValueError]] = [check.enqueue_sync("a"), await unhex.enqueue("a")]
    sizes: list[int] = measure([b""])
    mixed: list[float | Exception] = await parse(["1"])
    await record([Money(1)])
    await record.enqueue([Money(1)])  # wrong
    await record.enqueue(1)  # wrong
    await record(Money(1))  # wrong
    crunch.call(1).then(measure)  # wrong
    sizes = measure.enqueue_sync(b"").result_sync()  # wrong
    numbers: list[float] = await parse(["1"])  # wrong
    checked: list[bytes] = check(["a"])  # wrong
    app.batch_task(size=1)  # wrong
    app.batch_task(size=1, wait=1)(crunch.function)  # wrong

async def main() -> None:
    page: bytes = await (await fetch.options(countdown=1).enqueue("a")).result()
    direct: float = crunch(1)
    jobs: list[Job[float]] = await app.enqueue_many(crunch.call(x) for x in [1])
    await fetch.enqueue(1)  # wrong
    await crunch.enqueue()  # wrong
    text: str = await crunch.job("id").result()  # wrong
    fetch.options(countdwon=1)  # wrong
    fetch.enqueue("a")  # wrong
    app.conf.worker_concurency = 1  # wrong
"""


CHECKERS = {
    "mypy": ["mypy", "--strict", f"--cache-dir={ROOT / '.mypy_cache'}"],  # filled by `make lint`
    "pyright": ["pyright", "--pythonpath", sys.executable],
}
EXAMPLES = {"photos": "library.py", "documents": "model.py"}


@pytest.mark.slow
@pytest.mark.parametrize("checker", CHECKERS)
def test_wrong_arguments_results_and_options_are_flagged(checker, tmp_path):
    (tmp_path / "user.py").write_text(TYPED)
    for example, module in EXAMPLES.items():
        (tmp_path / example).mkdir()
        for name in ("__init__.py", module, "tasks.py"):
            (tmp_path / example / name).write_text((ROOT / "examples" / example / name).read_text())
    command = [sys.executable, "-m", *CHECKERS[checker], "user.py", *EXAMPLES]
    env = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # or it asks for its latest version
    report = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    flagged = set(re.findall(r"(\w+)\.py:(\d+)\S* (?:- )?error", report))
    lines = enumerate(TYPED.splitlines(), 1)
    assert flagged == {("user", str(n)) for n, line in lines if "# wrong" in line}, report
