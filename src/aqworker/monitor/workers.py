"""The workers, from their answers, their events and the broker's roster.

A worker that answers says itself whether it is running or shutting down, and one that has stopped
has said goodbye. A silent one is blocked while the broker still has it, and lost after that. Only
a poll that has reached the broker passes such a judgement, so an outage changes no status.
"""

import math
import time
from dataclasses import dataclass

import msgspec

from aqworker.app import App
from aqworker.control import wire
from aqworker.control.caller import Audience, Caller
from aqworker.control.shapes import Overview
from aqworker.drivers.broker import Roster
from aqworker.errors import AqworkerError
from aqworker.events import WorkerState
from aqworker.formats.event_batch import Event
from aqworker.monitor.nodes import STATUSES, Node, Status

__all__ = ["STATUSES", "Node", "Workers"]

PATIENCE = 2.0
"""How long a worker must stay silent after missing a poll, before it is blocked or lost."""
RECOVERY = 15.0
"""How long workers have to reconnect after an outage, before silence counts against them."""

_SHOWN_FOR = {"stopped": 600.0, "lost": 3600.0}
_MAX_GONE = 1000


@dataclass(slots=True)
class _Worker:
    id: str
    name: str
    heard_at: float
    """When its last answer or event came, or else when it was first seen on the roster."""
    status: Status | None = None
    """None for a member of the roster that is yet to be judged."""
    overview: Overview | None = None
    heartbeat: WorkerState | None = None
    missed_at: float | None = None
    """When the first of the polls that it has missed in a row ended."""

    @property
    def is_gone(self) -> bool:
        return self.status in _SHOWN_FOR

    @property
    def reports_block(self) -> bool:
        beat = self.heartbeat
        return beat is not None and beat.type == "worker-blocked" and beat.alive

    def revive(self) -> None:
        self.heard_at, self.missed_at = time.time(), None
        if self.heartbeat and self.heartbeat.type == "worker-blocked":
            self.heartbeat = None  # or it would be taken for the report of a later block
        is_draining = self.overview and self.overview.get("shutdown")
        self.status = "shutting down" if is_draining else "running"


class Workers:
    def __init__(self, app: App) -> None:
        self._app = app
        self.overviews: dict[str, Overview] = {}
        """The answers to the latest poll, by the workers' names."""
        self._known: dict[str, _Worker] = {}
        self._unnamed: list[float] = []
        """When each worker that the broker counts, and nothing names, was first missed."""
        self._has_silent_members = False
        self._judged_at = 0.0
        self._failed_at = -math.inf

    def nodes(self) -> list[Node]:
        """Return the live workers by name, and then the lost and the stopped."""
        answering = {overview["id"] for overview in self.overviews.values()}
        nodes: dict[str, Node] = {}
        for each in sorted(self._known.values(), key=_claim_to_name):
            if each.status is None or (each.status == "stopped" and each.name in nodes):
                continue
            name = wire.own_label(each.name, each.id) if each.name in nodes else each.name
            answers = each.id in answering and not each.is_gone
            nodes[name] = Node(
                name, each.id, each.status, each.heard_at, answers, each.overview, each.heartbeat
            )
        unnamed = [
            Node(f"(unnamed worker {number})", None, "blocked", since)
            for number, since in enumerate(self._overdue_unnamed(), 1)
        ]
        return sorted(
            [*nodes.values(), *unnamed],
            key=lambda node: (not node.is_alive, node.status == "stopped", node.name),
        )

    def unhidden_tasks(self) -> set[str]:
        """A stored job may lack the hidden flag, so show only tasks known to hide nothing."""
        told = [(name, task.hides_arguments) for name, task in self._app.tasks.items()]
        for overview in self.overviews.values():
            told += [(name, task["hidden"]) for name, task in overview["tasks"].items()]
        return {name for name, _ in told} - {name for name, hidden in told if hidden}

    def hear(self, event: Event) -> None:
        """Apply a worker's event. Any other is ignored."""
        try:
            beat = msgspec.convert(event, WorkerState)
        except msgspec.ValidationError:
            return
        answer = self.overviews.get(beat.hostname)
        id = beat.id or (answer["id"] if answer else None)
        if id is None or (worker := self._worker(id, beat.hostname)).status == "stopped":
            return
        worker.name, worker.heartbeat, worker.heard_at = beat.hostname, beat, time.time()
        if beat.type == "worker-offline":
            worker.status, worker.overview = "stopped", None
        elif beat.type != "worker-blocked":
            worker.revive()

    async def ask(self, timeout: float) -> None:
        """Poll the workers. Those that are known to be silent are not waited for."""
        audience = Audience(timeout=timeout, expected=self._expected())
        try:
            answers = await Caller.of(self._app._client).ask("_overview", {}, audience)
            # Read afterwards, so that an outage during the poll raises and blames no worker.
            roster = await self._app.backend().broker.roster(wire.TOPIC)
        except AqworkerError:
            self._failed_at = time.monotonic()
            raise
        replies = answers.replies
        self.overviews = {name: each for name, each in replies.items() if "error" not in each}
        for name, overview in self.overviews.items():
            if (worker := self._worker(overview["id"], name)).status != "stopped":
                worker.name, worker.overview = name, overview
                worker.revive()
        self._has_silent_members = roster.live > len(replies)
        self._judge_silent(roster, unexplained=roster.live - len(replies))
        self._forget_old()

    def _worker(self, id: str, name: str) -> _Worker:
        return self._known.setdefault(id, _Worker(id, name, time.time()))

    def _expected(self) -> set[str] | None:
        workers = [each for each in self._known.values() if not each.is_gone]
        if not self._has_silent_members and not any(each.reports_block for each in workers):
            return None
        return {each.id for each in workers if each.missed_at is None and not each.reports_block}

    def _judge_silent(self, roster: Roster, unexplained: int) -> None:
        """`unexplained` is how many of the broker's listeners have not answered."""
        for id, name in (roster.names or {}).items():
            self._worker(id, name)
        answered = {overview["id"] for overview in self.overviews.values()}
        silent = [
            each
            for each in self._known.values()
            if each.id not in answered and each.status != "stopped"
        ]
        connected = self._match_connections(silent, roster, unexplained)
        now, is_recovering = time.time(), time.monotonic() - self._failed_at < RECOVERY
        for worker in silent:
            worker.missed_at = worker.missed_at or now
            if worker.reports_block:
                worker.status = "blocked"
            elif now - worker.missed_at < PATIENCE or is_recovering:
                continue
            elif worker.id in connected:
                worker.status = "blocked"
            elif worker.status is None:  # it was on its way in or out, and has never been shown
                del self._known[worker.id]
            else:
                worker.status = "lost"
        unnamed = max(0, unexplained - len(connected)) if roster.names is None else 0
        self._unnamed = [*self._unnamed, *[now] * unnamed][:unnamed]
        self._judged_at = now

    def _match_connections(self, silent: list[_Worker], roster: Roster, count: int) -> set[str]:
        """Return the ids of the silent workers that the broker's `count` connections belong to.

        If it cannot name them, those that were blocked already are likelier than the newly silent.
        """
        if roster.names is not None:
            candidates = [each for each in silent if each.id in roster.names or each.reports_block]
            candidates.sort(key=lambda each: (not each.reports_block, each.status != "blocked"))
            return {each.id for each in candidates[: max(0, count)]}
        reporting = [each.id for each in silent if each.reports_block]
        others = [each for each in silent if not each.reports_block and not each.is_gone]
        ranked = [
            *reporting,
            *(each.id for each in others if each.status == "blocked"),
            *(None for _ in self._overdue_unnamed()),
            *(each.id for each in others if each.status != "blocked"),
        ]
        return set(filter(None, ranked[: max(0, count)]))

    def _overdue_unnamed(self) -> list[float]:
        return [since for since in self._unnamed if self._judged_at - since >= PATIENCE]

    def _forget_old(self) -> None:
        now = time.time()
        gone = [each for each in self._known.values() if each.is_gone]
        for rank, worker in enumerate(sorted(gone, key=lambda each: -each.heard_at)):
            if rank >= _MAX_GONE or now - worker.heard_at > _SHOWN_FOR[worker.status or ""]:
                del self._known[worker.id]


def _claim_to_name(worker: _Worker) -> tuple[bool, float]:
    """Of workers with one name, a live one keeps it, and then the one that was heard last."""
    return worker.is_gone, -worker.heard_at
