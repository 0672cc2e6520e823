"""A task that uses every durable feature, for workers that die at each of its boundaries.

A worker with `DIARY` set kills itself just before, and just after, each write to a journal and
each publish. It does so once for each of them, and the diary says which those were.
"""

import asyncio
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import psutil

from aqworker import App, TaskFailed, current_job, group
from aqworker.drivers.backend import Backend
from aqworker.formats.journal import decode_entry
from aqworker.formats.message import decode
from tests.support.sample import note
from tests.support.waiting import lines, until

app = App("durable")


@dataclass
class Approval:
    by: str


@app.task(name="count", queue="spared")
async def count(diary: Path, page: str) -> int:
    note(diary, f"child {page!r}")
    # Or the parent, which finds the result, would never get to note that it has sent the work.
    await until(lambda: "killed after append sent:count" in lines(diary), 300)
    if not page:
        raise ValueError("it is blank")
    return len(page.split())


@app.task(name="total")
async def total(counts: list[int | TaskFailed]) -> int:
    return sum(each for each in counts if isinstance(each, int))


@app.task(name="publish")
async def publish(diary: Path) -> tuple[int, Approval]:
    job = current_job()

    async def split() -> list[str]:
        note(diary, "ran split")
        await job.emit("splitting")
        return ["one two", "", "three"]

    pages = await job.step("split", split)
    counts = group((count.call(diary, page) for page in pages), return_exceptions=True)
    words = await job.run("count", counts.then(total))
    await job.emit(words)
    await job.sleep("cool-off", 0.3)
    approval, _ = await asyncio.gather(
        job.wait_for("approval", Approval, timeout="1h"), job.step("ask", note, diary, "ran ask")
    )
    await job.step("print", note, diary, "ran print")
    return words, approval


def _die_once(boundary):
    diary = Path(os.environ["DIARY"])
    if f"killed {boundary}" not in lines(diary):
        note(diary, f"killed {boundary}")
        worker = psutil.Process()
        if "aqworker.worker.pool.child_main" in " ".join(worker.cmdline()):
            worker = worker.parent()
        worker.send_signal(signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)


def _make_deadly(server, method, describe):
    harmless = getattr(server, method)

    async def deadly(*arguments):
        what = f"{method} {describe(*arguments)}"
        _die_once(f"before {what}")
        answer = await harmless(*arguments)
        if method == "append":
            note(os.environ["DIARY"], f"stored {what}")
        _die_once(f"after {what}")
        return answer

    setattr(server, method, deadly)


def _entries(*found):
    entries = [decode_entry(line.body) for line in found]
    return " ".join(f"{entry.kind}:{entry.name}" for entry in entries)


def _tasks(batch):
    return sorted({decode(each.body).task for each in batch})


def _arm(backend, *arguments, **options):
    _make_backend(backend, *arguments, **options)
    journals = backend.store.journals
    _make_deadly(journals, "append", lambda key, holder, found: _entries(*found))
    _make_deadly(journals, "emit", lambda key, holder, start, items: start)
    _make_deadly(journals, "suspend", lambda key, holder, seen, plan, ttl: plan.delay // 1000)
    _make_deadly(journals, "post", lambda key, line, *_: _entries(line))
    _make_deadly(journals, "end", lambda *_: "")
    _make_deadly(backend.broker, "publish", _tasks)


if "DIARY" in os.environ:
    _make_backend, Backend.__init__ = Backend.__init__, _arm
