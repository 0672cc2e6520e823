"""Tasks, workers and queues as text. Markup and escape codes from users are not obeyed."""

import time
from collections.abc import Iterable
from datetime import datetime

from rich.text import Text

from aqworker.client.statuses import as_datetime
from aqworker.config.names import printable
from aqworker.control.pausing import list_queues
from aqworker.formats import previews
from aqworker.formats.records import Progress, clip
from aqworker.monitor.backlogs import Backlog
from aqworker.monitor.job_views import JobView
from aqworker.monitor.jobs import Arguments, JobList
from aqworker.monitor.workers import Node
from aqworker.queues import QueueStats

Row = list[Text]

# Each heading has its width.
WORKER_COLUMNS = {"worker": 18, "status": 13, "running": 7, "started": 9, "lag": 6, "queues": 40}
QUEUE_COLUMNS = {
    "queue": 10,
    "backlog": 7,
    "oldest": 8,
    "held back": 9,
    "dead": 6,
    "running": 7,
    "delayed": 7,
    "suspended": 9,
}
TASK_COLUMNS = {"time": 12, "state": 9, "task": 26, "id": 8, "ran": 8, "detail": 160}

_MAX_REMARKS = 3
_SHORT_ARGUMENTS = 200
_MAX_ARGUMENTS = 200_000
"""How many characters of a job's arguments the screen can lay out without a pause."""
_COLOURS = {
    "SUCCESS": "green",
    "running": "green",
    "FAILURE": "bold red",
    "REJECTED": "bold red",
    "STARTED": "bold cyan",
    "WAITING": "blue",
    "RETRY": "yellow",
    "shutting down": "yellow",
    "blocked": "yellow",
    "lost": "bold red",
    "REVOKED": "magenta",
}


def plain(value: object, style: str = "") -> Text:
    text = "" if value is None else printable(str(value))
    return Text(text, style, no_wrap=True, overflow="ellipsis")


def worker_row(node: Node) -> Row:
    overview, beat = node.overview if node.answers else None, node.heartbeat
    started = (
        sum(overview["stats"]["total"].values()) if overview else beat.processed if beat else None
    )
    return [
        plain(_fitted(node.name, WORKER_COLUMNS["worker"])),
        _badge(node.status),
        _count(overview["running"] if overview else None),
        _count(started),
        _right(duration(overview["stats"]["loop_lag"] if overview else None)),
        plain(list_queues(node.queues, overview.get("paused", ()) if overview else ())),
    ]


def worker_remarks(nodes: Iterable[Node]) -> str:
    """Say what is wrong with the first few workers that are neither running nor stopped."""
    troubled = [node for node in nodes if node.status not in ("running", "stopped")]
    lines = [f"{node.name}: {node.detail}" for node in troubled[:_MAX_REMARKS]]
    if more := len(troubled) - len(lines):
        lines.append(f"And {more:,} more.")
    return "\n".join(lines)


def queue_row(name: str, stats: QueueStats, due: Backlog) -> Row:
    age = duration(due.oldest_age) if due.backlog else ""
    held_back = sum(due.held_back.values())
    return [
        plain(_fitted(name, QUEUE_COLUMNS["queue"], end=4), "yellow" if stats.paused else ""),
        _count(due.backlog),
        _right(f">{age}" if age and due.age_is_lower_bound else age),
        _count(held_back, "yellow" if held_back else ""),
        _count(stats.dead, "red" if stats.dead else ""),
        *map(_count, (due.running, due.later, stats.waiting)),
    ]


def list_status(found: JobList | None, is_live: bool, is_held: bool) -> str:
    if found is None or found.timed_out:
        reach = found and found.searched_to and f", back to {_clock(found.searched_to)}"
        return f"searching{reach or ''}…"
    cut = f"the first {len(found.jobs)}: o for older · " if found.next else ""
    if not is_live:
        return f"{cut}a long search is not repeated"
    return cut + ("held: escape goes live" if is_held else "live")


def task_row(task: JobView) -> Row:
    if remark := _remark(task):
        detail = plain(remark, "dim")
    elif task.state in ("FAILURE", "REJECTED", "RETRY"):
        detail = plain(task.exception, "red")
    elif task.state == "STARTED" and task.progress:
        detail = plain(_progress(task.progress), "cyan")
    elif task.waiting_for:
        detail = plain(previews.awaited(task.waiting_for), "blue")
    else:
        result = "" if task.result in (None, "None") else f" → {task.result}"
        detail = plain(f"{_arguments(task)}{result}".strip(), "dim")
    return [
        plain(_clock(task.sent or task.timestamp), "dim"),
        _badge(_state(task)),
        plain(task.name and _fitted(task.name, TASK_COLUMNS["task"], end=18)),
        plain(task.uuid[:8], "dim"),
        _right(duration(_ran_for(task))),
        detail,
    ]


def task_detail(task: JobView, whole: Arguments | None) -> Text:
    where = [task.queue and f"from {task.queue}", task.hostname and f"on {task.hostname}"]
    attempt = None if task.never_ran else f"attempt {task.retries + 1}"
    earlier = [f"attempt {each.attempt}: {each.error}" for each in task.earlier_attempts]
    if task.attempts_left_out:
        earlier.insert(1, f"({task.attempts_left_out:,} more are not kept)")
    is_long = whole and whole.text and (task.abridged or len(whole.text) > _SHORT_ARGUMENTS)
    fields = [
        ("task", f"{task.name}[{task.uuid}]"),
        ("state", ", ".join(filter(None, [_state(task), attempt, *where]))),
        ("note", _remark(task)),
        ("source", None if task.recorded else "events alone, as history does not have this job"),
        ("args", "long, so they come last" if is_long else _arguments(task)),
        ("progress", task.progress and _progress(task.progress)),
        ("awaits", previews.awaited(task.waiting_for)),
        ("result", task.result),
        ("error", task.exception),
        *(("earlier", each) for each in earlier),
    ]
    lines = [
        Text.assemble((f"{label:9}", "dim"), printable(value)) for label, value in fields if value
    ]
    if task.traceback:
        lines += [Text(), Text(printable(task.traceback.rstrip(), keep="\n"))]
    if is_long and whole and whole.text:
        title = "arguments, as far as they are kept" if whole.abridged else "whole arguments"
        text = clip(whole.text, _MAX_ARGUMENTS)
        lines += [Text(), Text(title, "dim"), Text(printable(text, keep="\n"))]
    return Text("\n").join(lines)


def _state(task: JobView) -> str:
    return "never ran" if task.never_ran else "lost" if task.state == "UNKNOWN" else task.state


def _remark(task: JobView) -> str | None:
    if task.state == "UNKNOWN":
        return "no worker holds it, and it has not ended"
    if not (task.never_ran or task.stopped_by):
        return None
    step = task.stopped_by
    culprit = f"step {step.task}[{step.id}]" if step else "an earlier step"
    return f"{culprit} {'was revoked' if task.state == 'REVOKED' else 'failed'}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _fitted(name: str, width: int, end: int = 7) -> str:
    """Cut a long name in the middle, since its end is what tells it from similar ones."""
    return name if len(name) <= width else f"{name[: width - end - 1]}…{name[-end:]}"


def _ran_for(task: JobView) -> float | None:
    if task.state == "STARTED" and task.started is not None:
        return max(0, time.time() - task.started)
    return task.runtime


def _arguments(task: JobView) -> str:
    return " ".join(each for each in (task.args, task.kwargs) if each and each not in ("()", "{}"))


def _progress(progress: Progress) -> str:
    total = "" if progress.total is None else f" of {progress.total:g}"
    return f"{progress.done:g}{total} {progress.message}".rstrip()


def _clock(moment: float | None) -> str:
    if (when := as_datetime(moment)) is None:
        return ""
    is_today = (when := when.astimezone()).date() == datetime.now().astimezone().date()
    return f"{when:%H:%M:%S}" if is_today else f"{when:%d %b %H:%M}"


def _badge(word: str) -> Text:
    return plain(word, _COLOURS.get(word, "dim"))


def _count(number: int | None, style: str = "") -> Text:
    return _right("" if number is None else f"{number:,}", style)


def _right(text: str, style: str = "") -> Text:
    return Text(text, style, justify="right")
