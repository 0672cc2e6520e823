"""A task and a worker as their events show them.

A task keeps the latest event of each type and host, by an order that depends on the events alone.
So the order in which they arrive makes no difference.
"""

import time
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from aqworker.formats.records import Awaited, Progress

Phase = Literal[
    "PENDING",
    "RECEIVED",
    "STARTED",
    "RETRY",
    "WAITING",
    "SUCCESS",
    "FAILURE",
    "REJECTED",
    "REVOKED",
    "UNKNOWN",
]
"""The state of a task as its events show it. `UNKNOWN` is for a task that is `lost`."""

FAILED: frozenset[Phase] = frozenset({"FAILURE", "REJECTED"})
FINAL: frozenset[Phase] = FAILED | {"SUCCESS", "REVOKED"}

PHASES: dict[str, Phase] = {
    "task-sent": "PENDING",
    "task-received": "RECEIVED",
    "task-started": "STARTED",
    "task-progress": "STARTED",
    "task-released": "PENDING",
    "task-suspended": "WAITING",
    "task-retried": "RETRY",
    "task-rejected": "REJECTED",
    "task-revoked": "REVOKED",
    "task-failed": "FAILURE",
    "task-succeeded": "SUCCESS",
}
_RANKS = {type: rank for rank, type in enumerate(PHASES)}

_WorkerEventType = Literal["worker-online", "worker-heartbeat", "worker-blocked", "worker-offline"]
TYPES = (*PHASES, *get_args(_WorkerEventType))

_MISSED_HEARTBEATS = 3

_Seconds = Annotated[float, Meta(ge=0, le=2**36)]


class TaskEvent(msgspec.Struct, kw_only=True, gc=False):
    type: str
    uuid: str
    hostname: str = ""
    timestamp: _Seconds = 0
    clock: int = 0
    pid: int | None = None
    name: str | None = None
    retries: int = 0
    turn: int = 0
    sent: float | None = None
    args: str | None = None
    kwargs: str | None = None
    queue: str | None = None
    eta: str | None = None
    expires: str | None = None
    root_id: str | None = None
    parent_id: str | None = None
    wait: _Seconds | None = None
    progress: Progress | None = None
    waiting_for: tuple[Awaited, ...] = ()
    result: str | None = None
    runtime: _Seconds | None = None
    exception: str | None = None
    traceback: str | None = None
    requeue: bool = False
    terminated: bool = False
    expired: bool = False

    @property
    def phase(self) -> Phase:
        return "PENDING" if self.requeue else PHASES[self.type]

    def order(self) -> tuple[object, ...]:
        stage = 2 if self.phase in FINAL else self.type != "task-sent"
        # A suspension ends its turn, whatever a stale delivery of that turn goes on to report.
        run = self.retries, self.turn, self.type == "task-suspended"
        return stage, run, self.timestamp, _RANKS[self.type], self.clock, self.hostname

    def weight(self) -> tuple[object, ...]:
        """Hosts' clocks may differ, so a worker that holds the task outranks one that held it."""
        stage, run, *rest = self.order()
        return stage, run, self.phase != "PENDING", *rest


def read_task_event(event: object) -> TaskEvent | None:
    try:
        typed = msgspec.convert(event, TaskEvent)
    except msgspec.ValidationError:
        return None
    return typed if typed.type in PHASES else None


class TaskState:
    """One job, as its events show it. An attribute is None until an event has supplied it."""

    __slots__ = ("_by_host", "_events", "_latest", "lost", "uuid")

    _latest: TaskEvent
    _by_host: dict[str, TaskEvent]
    lost: bool
    """Whether a monitor has found that no worker holds the task. A later event clears this."""

    def __init__(self, first: TaskEvent) -> None:
        self.uuid = first.uuid
        """The job's id."""
        self._start_with(first)

    @property
    def state(self) -> Phase:
        """The job's state, such as `"STARTED"` or `"SUCCESS"`."""
        return "UNKNOWN" if self.lost else self._latest.phase

    @property
    def name(self) -> str | None:
        """The task's name."""
        return self._latest.name or self._told("name")

    @property
    def hostname(self) -> str | None:
        """The node name of the worker that had the task last."""
        return None if self._latest.type == "task-sent" else self._latest.hostname

    @property
    def timestamp(self) -> float:
        """The time of the latest event, in Unix seconds."""
        return self._latest.timestamp

    @property
    def retries(self) -> int:
        """How many times the job has been retried."""
        return self._latest.retries

    @property
    def sent(self) -> float | None:
        """When the job was enqueued, in Unix seconds."""
        return self._latest.sent

    @property
    def started(self) -> float | None:
        """When the latest attempt began, or last woke from a wait, in Unix seconds."""
        event = self._events.get("task-started")
        return event.timestamp if event else None

    @property
    def queue(self) -> str | None:
        """The name of the job's queue."""
        return self._told("queue")

    @property
    def args(self) -> str | None:
        """The positional arguments as text. Long values are cut, and secret ones are hidden."""
        return self._told("args")

    @property
    def kwargs(self) -> str | None:
        """The keyword arguments as text, cut and hidden in the same way."""
        return self._told("kwargs")

    @property
    def result(self) -> str | None:
        """The result as text, if the job has succeeded and its task keeps results."""
        return self._latest.result

    @property
    def runtime(self) -> float | None:
        """How many seconds the latest attempt ran, without its waits. None while it runs."""
        return self._latest.runtime

    @property
    def exception(self) -> str | None:
        """The exception of the latest failed attempt, as text."""
        return self._told("exception")

    @property
    def traceback(self) -> str | None:
        """The traceback of the latest failed attempt."""
        return self._told("traceback")

    @property
    def progress(self) -> Progress | None:
        """The progress that the latest attempt last reported."""
        events = [each for each in self._in_order() if each.retries == self.retries]
        return next((each.progress for each in events if each.progress), None)

    @property
    def waiting_for(self) -> tuple[Awaited, ...]:
        """What a WAITING job waits for: the first 10 things, if there are more."""
        return self._latest.waiting_for

    def as_dict(self) -> dict[str, Any]:
        """Return the attributes as plain data, along with event fields such as `eta` and `pid`."""
        properties = [name for name, each in vars(TaskState).items() if isinstance(each, property)]
        started = self._events.get("task-started")
        return {
            "uuid": self.uuid,
            **{name: msgspec.to_builtins(getattr(self, name)) for name in properties},
            **{name: self._told(name) for name in ("eta", "expires", "root_id", "parent_id")},
            "pid": started and started.pid,
            "wait": started and started.wait,
            "terminated": self._latest.terminated,
            "expired": self._latest.expired,
        }

    def __repr__(self) -> str:
        return f"<TaskState {self.name}[{self.uuid}] {self.state}>"

    def add(self, event: TaskEvent) -> None:
        if (sent := event.sent or 0) != (ours := self._latest.sent or 0):
            if sent > ours:  # a later job has taken the id
                self._start_with(event)
            return
        order, rival = event.order(), self._events.get(event.type)
        if rival is None or order > rival.order():
            self._events[event.type] = event
        hosts = self._by_host
        if event.hostname not in hosts or order > hosts[event.hostname].order():
            hosts[event.hostname], self.lost = event, False
            self._latest = event if len(hosts) == 1 else max(hosts.values(), key=TaskEvent.weight)

    def _start_with(self, event: TaskEvent) -> None:
        self._events = {event.type: event}
        self._by_host = {event.hostname: event}
        self._latest, self.lost = event, False

    def _in_order(self) -> list[TaskEvent]:
        return sorted(self._events.values(), key=TaskEvent.order, reverse=True)

    def _told(self, field: str) -> str | None:
        telling = [each for each in self._events.values() if getattr(each, field) is not None]
        if len(telling) > 1:
            telling.sort(key=TaskEvent.order)
        return getattr(telling[-1], field) if telling else None


class WorkerState(msgspec.Struct, kw_only=True):
    """One worker, as its latest event shows it."""

    type: _WorkerEventType
    """The type of that event: `worker-online`, `-heartbeat`, `-blocked` or `-offline`."""
    hostname: str
    """The worker's node name."""
    id: str | None = None
    """A `destination` that reaches only this worker, even if another has the same node name."""
    timestamp: _Seconds = 0
    """When the worker sent the event, in Unix seconds by the worker's clock."""
    local_received: float | None = None
    """When the event arrived, in Unix seconds by this machine's clock."""
    clock: int = 0
    """The worker's logical clock."""
    pid: int | None = None
    """The id of the worker's main process."""
    freq: _Seconds = 2.0
    """The seconds between the worker's heartbeat events."""
    active: int = 0
    """How many tasks the worker is running."""
    processed: int = 0
    """How many attempts the worker has started."""
    loadavg: list[float] = []
    """The host's load average over 1, 5 and 15 minutes."""
    dropped: int = 0
    """How many events the worker has dropped because it could not send them."""
    sw_ident: str | None = None
    """The worker's software: `aqworker`."""
    sw_ver: str | None = None
    """The worker's version of aqworker."""
    sw_sys: str | None = None
    """The worker's operating system, such as `Linux`."""
    blocked_for: _Seconds | None = None
    """In `worker-blocked`, for how many seconds the event loop has been blocked."""
    blocked_at: str | None = None
    """In `worker-blocked`, the file and line that the event loop's thread is at."""
    blocking_task: str | None = None
    """In `worker-blocked`, the name of the task that blocks the event loop, if a task does."""
    blocking_job: str | None = None
    """In `worker-blocked`, the id of that task's job."""
    queues: list[str] = []
    """In `worker-blocked`, the queues that the worker consumes."""

    @property
    def alive(self) -> bool:
        """False once the worker has announced its shutdown, or has missed three heartbeats."""
        silence = time.time() - (self.local_received or self.timestamp)
        return self.type != "worker-offline" and silence < _MISSED_HEARTBEATS * self.freq
