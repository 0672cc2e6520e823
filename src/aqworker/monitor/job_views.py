"""One job as the monitors show it: what history has, and what only events can add. No I/O."""

import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from aqworker.client.statuses import JobStatus
from aqworker.events import TaskState
from aqworker.events.views import FINAL, Phase
from aqworker.formats.records import EXPIRED, Awaited, Progress, StoppedBy, clip

_MAX_PREVIEW = 1000
_LINE = 88


class AttemptView(Struct):
    attempt: int
    error: str
    worker: str | None
    at: float | None


class JobView(Struct, kw_only=True):
    """The fields up to `expired` are those of `TaskState.as_dict`. Times are Unix seconds."""

    uuid: str
    state: Phase
    name: str | None = None
    hostname: str | None = None
    timestamp: float | None = None
    """When it last changed, as far as is known."""
    retries: int = 0
    sent: float | None = None
    started: float | None = None
    queue: str | None = None
    args: str | None = None
    kwargs: str | None = None
    result: str | None = None
    runtime: float | None = None
    exception: str | None = None
    traceback: str | None = None
    progress: Progress | None = None
    waiting_for: tuple[Awaited, ...] = ()
    eta: str | None = None
    expires: str | None = None
    root_id: str | None = None
    parent_id: str | None = None
    pid: int | None = None
    wait: float | None = None
    terminated: bool = False
    expired: bool = False
    recorded: bool = False
    """False if only events tell of the job."""
    abridged: bool = False
    """Whether `args` or `kwargs` may be cut."""
    hides_arguments: bool = False
    earlier_attempts: tuple[AttemptView, ...] = ()
    attempts_left_out: int = 0
    workflow_id: str | None = None
    is_durable: bool = False
    never_ran: bool = False
    stopped_by: StoppedBy | None = None

    @property
    def is_delayed(self) -> bool:
        if self.state not in ("PENDING", "RETRY") or self.eta is None:
            return False
        try:
            return datetime.fromisoformat(self.eta).timestamp() > time.time()
        except ValueError:  # another program's event may say anything
            return False


def view_of_events(heard: TaskState) -> JobView:
    view = msgspec.convert(heard.as_dict(), JobView)
    view.abridged = any(mark in f"{view.args}{view.kwargs}" for mark in ("...", "characters cut]"))
    return view


def view_of(status: JobStatus, heard: TaskState | None) -> JobView:
    view = _view_of_status(status)
    is_same_job = heard and abs((heard.sent or 0) - (view.sent or heard.sent or 0)) < 0.001
    if heard and is_same_job and not (status.never_ran or status.stopped_by):
        _add_events(view, view_of_events(heard))
    return view


def _view_of_status(status: JobStatus) -> JobView:
    times = status.enqueued_at, status.due_at, status.started_at, status.ended_at
    sent, due, started, ended = map(_seconds, times)
    view = JobView(
        uuid=status.id,
        state=status.state.value,
        name=status.task,
        hostname=status.worker,
        timestamp=ended or started or sent,
        retries=max(0, status.attempt - 1),
        sent=sent,
        started=started,
        queue=status.queue,
        runtime=max(0, ended - started) if started and ended else None,
        progress=status.progress,
        waiting_for=status.waiting_for,
        eta=status.due_at.isoformat() if status.due_at else None,
        root_id=status.root_id,
        parent_id=status.parent_id,
        wait=max(0, started - (due or sent)) if started and sent else None,
        expired=status.failure == EXPIRED,
        recorded=True,
        hides_arguments=status.hides_arguments,
        earlier_attempts=tuple(
            AttemptView(each.attempt, str(each.failure), each.worker, _seconds(each.at))
            for each in status.earlier_attempts
        ),
        attempts_left_out=status.attempts_left_out,
        workflow_id=status.workflow_id,
        is_durable=status.is_durable,
        never_ran=status.never_ran,
        stopped_by=status.stopped_by,
    )
    if status.is_durable:  # its times are those of its last wake alone
        view.runtime = view.wait = None
    if status.args is not None:
        whole = repr(tuple(status.args)), repr(status.kwargs)
        view.args, view.kwargs = (clip(text, _MAX_PREVIEW) for text in whole)
        view.abridged = status.abridged or (view.args, view.kwargs) != whole
    if status.failure and not (status.never_ran or status.stopped_by):  # or it is another step's
        view.exception, view.traceback = str(status.failure), status.failure.traceback or None
    return view


def _add_events(view: JobView, heard: JobView) -> None:
    if _is_ahead(heard, view):
        view.state, view.retries, view.timestamp = heard.state, heard.retries, heard.timestamp
        view.hostname, view.started, view.runtime = heard.hostname, heard.started, None
        view.waiting_for = heard.waiting_for
    if view.args is None and not view.hides_arguments:
        view.args, view.kwargs, view.abridged = heard.args, heard.kwargs, heard.abridged
    for field in ("queue", "sent", "eta", "expires", "root_id", "parent_id"):
        setattr(view, field, getattr(view, field) or getattr(heard, field))
    if (view.state, view.retries) != (heard.state, heard.retries):
        return
    view.terminated, view.expired = heard.terminated, view.expired or heard.expired
    # Events have these exactly, where a record has only the times to work them out from.
    for field in ("timestamp", "runtime", "wait", "pid", "result", "progress"):
        if (value := getattr(heard, field)) is not None:
            setattr(view, field, value)
    for field in ("hostname", "started", "exception", "traceback"):
        setattr(view, field, getattr(view, field) or getattr(heard, field))


def _is_ahead(heard: JobView, stored: JobView) -> bool:
    """Records are written a little after the fact, and know neither RECEIVED nor REJECTED."""
    if stored.state in FINAL:
        return (stored.state, heard.state) == ("FAILURE", "REJECTED")
    if heard.state in FINAL:
        return True
    is_held = heard.state in ("RECEIVED", "STARTED") and heard.retries >= stored.retries
    return is_held and stored.state in ("PENDING", "RETRY")


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


def format_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Lay out whole arguments, each on its own lines.

    Unlike pprint, this never breaks a string, so a search of the page finds any part of one.
    """
    named = (f"{name}={_format(value, '')}" for name, value in kwargs.items())
    return "\n".join([*(_format(value, "") for value in args), *named])


def _format(value: object, indent: str) -> str:
    inner = f"{indent}  "
    if type(value) is dict:
        ends, items = "{}", [f"{key!r}: {_format(each, inner)}" for key, each in value.items()]
    elif type(value) is list and any(type(each) in (dict, list) for each in value):
        ends, items = "[]", [_format(each, inner) for each in value]
    else:
        return repr(value)
    if len(indent) + sum(len(item) + 2 for item in items) <= _LINE:
        return f"{ends[0]}{', '.join(items)}{ends[1]}"
    return "".join([ends[0], *(f"\n{inner}{item}," for item in items), f"\n{indent}{ends[1]}"])
