"""Watching a cluster: its events, and regular polls of its workers and queues."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NoReturn, Self

from aqworker.app import App
from aqworker.client import following
from aqworker.control.scheduled import delayed_tasks
from aqworker.control.shapes import Overview
from aqworker.errors import AqworkerError
from aqworker.events import State, Subscription, TaskState, WorkerState
from aqworker.events.views import FINAL, PHASES, TaskEvent, read_task_event
from aqworker.formats import previews
from aqworker.formats.event_batch import Event
from aqworker.formats.message import Message
from aqworker.formats.records import Record
from aqworker.monitor.history import History
from aqworker.queues import QueueStats
from aqworker.runtime.timing import spawn, stop, wait_for_event

POLL_INTERVAL = 2.0

_OFFLINE_SHOWN_FOR = 600.0
_DROPS_SHOWN_FOR = 120.0
_MAX_REMEMBERED = 200


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    """Where workers share a name, all but the first have a suffix, as in `name#3f9a1c`."""
    status: Literal["online", "silent", "offline"]
    overview: Overview | None
    heartbeat: WorkerState | None

    @property
    def id(self) -> str | None:
        """Unlike the name, the id never passes to a later worker."""
        if self.overview:
            return self.overview["id"]
        return self.heartbeat.id if self.heartbeat else None


class Monitor:
    """While open, keeps task events on and its state current. It reconnects after outages."""

    def __init__(self, app: App, on_task: Callable[[TaskEvent], None] | None = None) -> None:
        self.app = app
        self.state = State()
        self.history = History()
        self.queues: dict[str, QueueStats] = {}
        self._on_task = on_task
        self._events: Subscription | None = None
        self._failures: dict[str, AqworkerError] = {}
        self._overviews: dict[str, Overview] = {}
        self._missing: list[str] = []
        self._unheld: set[tuple[str, float]] = set()
        self._drop_counts: dict[str, int] = {}
        self._dropped_at = 0.0
        self.dropped = 0
        """How many events this monitor or the workers have dropped lately."""
        self._first_try = asyncio.Event()
        self._outdated = asyncio.Event()
        self._refreshing = asyncio.Lock()
        self._services: list[asyncio.Task[NoReturn]] = []

    async def __aenter__(self) -> Self:
        """Return after the first poll, even if the broker is down."""
        self._services = [spawn(self._listen()), spawn(self._sample())]
        try:
            await self._first_try.wait()
            await self.refresh()
        except BaseException:
            await self.__aexit__()
            raise
        self._services.append(spawn(self._poll()))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await stop(*self._services)

    @property
    def problem(self) -> AqworkerError | None:
        """The error that keeps the state from being current, if there is one."""
        return (self._events and self._events.error) or next(iter(self._failures.values()), None)

    def nodes(self) -> list[Node]:
        heartbeats, recently = self.state.workers, time.time() - _OFFLINE_SHOWN_FOR
        nodes = {
            name: Node(name, "online", overview, heartbeats.get(overview["hostname"]))
            for name, overview in self._overviews.items()
        }
        for name, beat in heartbeats.items():
            if name not in nodes and (beat.local_received or 0) > recently:
                nodes[name] = Node(name, "silent" if beat.alive else "offline", None, beat)
        for name in self._missing:
            nodes.setdefault(name, Node(name, "silent", None, None))
        return sorted(nodes.values(), key=lambda node: (node.status == "offline", node.name))

    def search(self, text: str, states: Collection[str], limit: int) -> list[TaskState]:
        """Return the newest tasks that have all the words, and one of the states if given."""
        words = text.casefold().split()

        def matches(task: TaskState) -> bool:
            if states and task.state not in states:
                return False
            haystack = _searchable(task) if words else ""
            return all(word in haystack for word in words)

        return list(islice(filter(matches, reversed(self.state.tasks.values())), limit))

    async def look_up(self, id: str) -> TaskState | None:
        """Ask the store too: a job may have ended with no event, as when revoked in a queue."""
        heard = self.state.tasks.get(id)
        if self.problem or (heard and heard.state in FINAL | {"STARTED"}):
            return heard
        record = await following.look_up(self.app.backend(), id)
        if record is None or (heard and not record.state.final):
            return heard
        event = _as_event(record, heard, hidden=record.task not in self._unhidden_tasks())
        if heard is None:  # it does not belong among the recent ones
            return TaskState(event)
        self.state.add(event)
        return heard

    async def delayed(self) -> list[tuple[str, Message]]:
        """Return the tasks that are due first, each with its queue."""
        lanes = [lane for queue in self.queues for lane in self.app.queues.lanes(queue)]
        found = await delayed_tasks(self.app.backend().broker, lanes)
        plain = self._unhidden_tasks()
        for _, message in found:
            message.hidden |= message.task not in plain
        return found

    async def refresh(self) -> None:
        async with self._refreshing:
            try:
                await self._ask_workers()
                # RabbitMQ lists no queues, and one that has lost its workers must stay listed.
                consumed = [queue for each in self._overviews.values() for queue in each["queues"]]
                remembered = islice(self.queues, _MAX_REMEMBERED)
                names = sorted({*await self.app.queues.names(), *consumed, *remembered})
                self.queues = await self.app.queues.stats(*names)
            except AqworkerError as error:
                self._failures["asking"] = error
            else:
                self._failures.pop("asking", None)

    def _unhidden_tasks(self) -> set[str]:
        """A stored job may lack the hidden flag, so show only tasks known to hide nothing."""
        told = [(name, task.hides_arguments) for name, task in self.app.tasks.items()]
        for overview in self._overviews.values():
            told += [(name, task["hidden"]) for name, task in overview["tasks"].items()]
        return {name for name, _ in told} - {name for name, hidden in told if hidden}

    async def _ask_workers(self) -> None:
        replies = await self.app.control.inspect(timeout=POLL_INTERVAL).ask("_overview")
        self._overviews = {name: each for name, each in replies.items() if "error" not in each}
        self._missing = [*replies.missing, *replies.keys() - self._overviews.keys()]
        for overview in self._overviews.values():
            for recap in overview["active"]:
                known = self.state.tasks.get(recap["uuid"])
                if known is None or known.args is None or known.state not in FINAL | {"STARTED"}:
                    self.state.event(recap | {"hostname": overview["hostname"], "runtime": None})
        self._mark_lost_tasks()

    def _mark_lost_tasks(self) -> None:
        """Events can be missed. A task that no worker holds in two polls is not running."""
        held = {id for overview in self._overviews.values() for id in overview["held"]}
        silent = {node.name for node in self.nodes() if node.status == "silent"}
        before, self._unheld = self._unheld, set()
        for task in self.state.unfinished_tasks():
            in_worker = task.state in ("RECEIVED", "STARTED", "UNKNOWN")
            if in_worker and task.uuid not in held and task.hostname not in silent:
                self._unheld.add((task.uuid, task.timestamp))
                task.lost = (task.uuid, task.timestamp) in before
            else:
                task.lost = False

    async def _poll(self) -> NoReturn:
        while True:
            await wait_for_event(self._outdated, POLL_INTERVAL)
            self._outdated.clear()
            await self.refresh()

    async def _sample(self) -> NoReturn:
        while True:
            if self.queues and self.problem is None:
                self.history.sample(time.time(), sum(each.ready for each in self.queues.values()))
            self._count_drops()
            await asyncio.sleep(0.5)

    def _count_drops(self) -> None:
        before = self._drop_counts
        self._drop_counts = {name: worker.dropped for name, worker in self.state.workers.items()}
        self._drop_counts[""] = self._events.dropped if self._events else 0
        if new := sum(max(0, n - before.get(name, n)) for name, n in self._drop_counts.items()):
            self.dropped, self._dropped_at = self.dropped + new, time.monotonic()
        elif time.monotonic() - self._dropped_at > _DROPS_SHOWN_FOR:
            self.dropped = 0

    async def _listen(self) -> NoReturn:
        while True:
            try:
                async with self.app.events.subscribe(enable=True) as self._events:
                    self._failures.pop("listening", None)
                    self._first_try.set()
                    async for event in self._events:
                        self._apply_event(event)
            except AqworkerError as error:
                self._failures["listening"] = error
            finally:
                self._first_try.set()
            await asyncio.sleep(1)

    def _apply_event(self, event: Event) -> None:
        if (typed := read_task_event(event)) is None:
            self.state.event(event)
            if event.get("type") in ("worker-online", "worker-offline"):
                self._outdated.set()
        else:
            self.state.add(typed)
            self.history.add(typed, event["local_received"])
            if self._on_task is not None:
                self._on_task(typed)


def _searchable(task: TaskState) -> str:
    fields = (task.uuid, task.name, task.state, task.queue, task.hostname)
    texts = (task.args, task.kwargs, task.result, task.exception)
    return "\n".join(filter(None, (*fields, *texts))).casefold()


def _as_event(record: Record, heard: TaskState | None, hidden: bool) -> TaskEvent:
    failure = record.failure
    result = previews.HIDDEN if hidden or not record.result else previews.value(record.result)
    return TaskEvent(
        type=next(type for type, phase in PHASES.items() if phase == record.state),
        uuid=record.id,
        name=record.task,
        hostname=(heard.hostname if heard else None) or "",
        sent=heard.sent if heard else None,
        timestamp=record.at,
        retries=record.attempt - 1,
        progress=record.progress,
        result=repr(result) if record.result else None,
        exception=str(failure) if failure else None,
        traceback=failure.traceback if failure else None,
    )
