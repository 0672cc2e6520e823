"""Tasks, workers and queues as text. Whatever users wrote is neither markup nor an escape code."""

import time
from datetime import datetime

from rich.text import Text

from aqworker.events import TaskState
from aqworker.monitor.monitor import Node
from aqworker.names import printable
from aqworker.queues import QueueStats
from aqworker.records import Progress

Row = list[Text]

# Each heading has its width.
WORKER_COLUMNS = {"worker": 22, "status": 7, "running": 7, "started": 10, "lag": 7, "queues": 40}
QUEUE_COLUMNS = {"queue": 12, "ready": 9, "held": 6, "delayed": 7, "dead": 7}
TASK_COLUMNS = {"time": 8, "state": 8, "task": 26, "id": 8, "ran": 8, "detail": 160}

_COLOURS = {
    "SUCCESS": "green",
    "online": "green",
    "FAILURE": "bold red",
    "REJECTED": "bold red",
    "STARTED": "bold cyan",
    "RETRY": "yellow",
    "silent": "yellow",
    "REVOKED": "magenta",
}


def plain(value: object, style: str = "") -> Text:
    text = "" if value is None else printable(str(value))
    return Text(text, style, no_wrap=True, overflow="ellipsis")


def worker_row(node: Node) -> Row:
    overview, beat = node.overview, node.heartbeat
    started = (
        sum(overview["stats"]["total"].values()) if overview else beat.processed if beat else None
    )
    return [
        plain(node.name),
        _badge(node.status),
        _count(overview["running"] if overview else None),
        _count(started),
        _right(duration(overview["stats"]["loop_lag"] if overview else None)),
        plain(overview and ", ".join(overview["queues"])),
    ]


def queue_row(name: str, stats: QueueStats) -> Row:
    dead = _count(stats.dead, "red" if stats.dead else "")
    return [plain(name), _count(stats.ready), _count(stats.unacked), _count(stats.delayed), dead]


def task_row(task: TaskState) -> Row:
    if task.state in ("FAILURE", "REJECTED", "RETRY"):
        detail = plain(task.exception, "red")
    elif task.state == "STARTED" and task.progress:
        detail = plain(_progress(task.progress), "cyan")
    else:
        detail = plain(_call(task), "dim")
    return [
        plain(_clock(task.timestamp), "dim"),
        _badge(task.state),
        plain(task.name),
        plain(task.uuid[:8], "dim"),
        _right(duration(_ran_for(task))),
        detail,
    ]


def task_detail(task: TaskState) -> Text:
    fields = {
        "id": task.uuid,
        "task": task.name,
        "state": f"{task.state}, attempt {task.retries + 1}",
        "where": " on ".join(filter(None, [task.queue, task.hostname])),
        "args": task.args,
        "kwargs": task.kwargs,
        "progress": task.progress and _progress(task.progress),
        "result": task.result,
        "error": task.exception,
    }
    lines = [
        Text.assemble((f"{label:9}", "dim"), printable(str(value)))
        for label, value in fields.items()
        if value
    ]
    if task.traceback:
        lines += [Text(), Text(printable(task.traceback.rstrip(), keep="\n"))]
    return Text("\n").join(lines)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _ran_for(task: TaskState) -> float | None:
    if task.state == "STARTED" and task.started is not None:
        return max(0, time.time() - task.started)
    return task.runtime


def _call(task: TaskState) -> str:
    parts = [each for each in (task.args, task.kwargs) if each not in (None, "()", "{}")]
    result = [] if task.result in (None, "None") else ["→", task.result]
    return " ".join(map(str, [*parts, *result]))


def _progress(progress: Progress) -> str:
    total = "" if progress.total is None else f" of {progress.total:g}"
    return f"{progress.done:g}{total} {progress.message}".rstrip()


def _clock(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment).astimezone():%H:%M:%S}"


def _badge(word: str) -> Text:
    return plain(word, _COLOURS.get(word, "dim"))


def _count(number: int | None, style: str = "") -> Text:
    return _right("" if number is None else f"{number:,}", style)


def _right(text: str, style: str = "") -> Text:
    return Text(text, style, justify="right")
