"""Which of a run's failed and cancelled calls have to do with the error that ends its attempt.

Those are the calls that raised the error, the calls that went wrong beside them, and any that the
task has not dealt with. It has dealt with one if code that can have seen it has since made another
call, other than to clean up on the way out.
"""

import asyncio
import itertools
import sys
from asyncio import CancelledError
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from aqworker.durable import paused_tasks
from aqworker.durable.halting import Halt
from aqworker.durable.paused_tasks import Task


class _Moment(NamedTuple):
    serial: int
    stage: int
    """This goes up whenever the job's own asyncio task has moved on from an `await`."""


@dataclass(slots=True, eq=False)
class Setback:
    """A call's error, or its cancellation."""

    name: str
    error: BaseException
    at: _Moment
    tasks: tuple[Task, ...]
    """The asyncio task that made the call, the one that was awaiting that task, and so on."""

    @property
    def is_unread(self) -> bool:
        """Whether its task has ended in an error that nobody has asked for."""
        return bool(getattr(self.tasks[0], "_log_traceback", False))


class _Call(NamedTuple):
    name: str
    at: _Moment
    task: Task
    handling: BaseException | None
    root_handling: BaseException | None
    """What an `except` or `finally` block has in hand: in that task, and in the job's own."""


class Findings(NamedTuple):
    causes: set[Setback]
    clean_up: list[str]
    """The calls that the task made only on the error's way out."""


class Causes:
    """Keeps a run's setbacks and the calls after them, to judge them if the attempt fails."""

    def __init__(self, halt: Halt) -> None:
        self._halt = halt
        self.setbacks: list[Setback] = []
        self._serials = itertools.count()
        self._call_serials: dict[str, int] = {}
        self._later_calls: list[_Call] = []
        """Since the first setback."""
        self._parents: dict[Task, Task] = {}
        self._stage = 0
        self._root_awaited: object = None

    def on_call(self, name: str) -> None:
        self._call_serials[name] = next(self._serials)
        if self.setbacks and (task := asyncio.current_task()) and (root := self._halt.root):
            own = sys.exception()
            in_root = own if task is root else paused_tasks.error_in_hand(root)
            self._later_calls.append(_Call(name, self._now(), task, own, in_root))

    def on_setback(self, name: str, error: BaseException) -> Setback:
        task = asyncio.current_task() or self._halt.root
        assert task is not None
        self.setbacks.append(setback := Setback(name, error, self._now(), self._lineage(task)))
        return setback

    def of(self, error: BaseException) -> Findings:
        unread = {each for each in self.setbacks if each.is_unread}  # first: looking reads them
        ends = {id(each.error) for each in self.setbacks}
        nearest = set(map(id, with_causes(error, ends)))
        culprits = [each for each in self.setbacks if id(each.error) in nearest]
        unwinding = self._unwinding(nearest, ends)
        going_on = [call for call in self._later_calls if call.name not in unwinding]
        latest = {call.task: call.at.serial for call in going_on}
        stage = max((c.at.stage for c in going_on if id(c.root_handling) not in nearest), default=0)
        unanswered = [
            each
            for each in self.setbacks
            if each.at.stage >= stage and all(latest.get(t, 0) < each.at.serial for t in each.tasks)
        ]
        escaped = [
            each
            for each in self.setbacks
            if _has_failed(each.tasks[0]) and latest.get(each.tasks[0], 0) < each.at.serial
        ]
        return Findings(
            {*unread, *unanswered, *self._within(culprits, error), *_beside(culprits, escaped)},
            [c.name for c in self._later_calls if c.name in unwinding or c.at.stage > stage],
        )

    def clear(self) -> None:
        """Errors and tasks lead back here, which makes a cycle."""
        self.setbacks, self._later_calls, self._parents, self._root_awaited = [], [], {}, None

    def _within(self, culprits: list[Setback], error: BaseException) -> Iterator[Setback]:
        """The culprits and their inner steps, but no earlier error that they were to handle."""
        if culprits:
            began = min(self._call_serials[each.name] for each in culprits)
            chain = set(map(id, with_causes(error)))
            yield from (s for s in self.setbacks if s.at.serial > began and id(s.error) in chain)

    def _unwinding(self, nearest: Container[int], ends: Container[int]) -> set[str]:
        """Return the calls that a task has made with an error in hand that then left the task."""
        cut_short = {each.name for each in self.setbacks if isinstance(each.error, CancelledError)}
        leaving = {
            (call.task, id(call.handling))
            for call in self._later_calls
            if call.handling is not call.root_handling
            and (call.name in cut_short or isinstance(call.handling, CancelledError))
        }
        for task in {call.task for call in self._later_calls}:
            if task.done() and not task.cancelled():
                leaving.update((task, id(each)) for each in with_causes(task.exception(), ends))
        return {
            call.name
            for call in self._later_calls
            if call.handling is not None
            and (id(call.handling) in nearest or (call.task, id(call.handling)) in leaving)
        }

    def _now(self) -> _Moment:
        awaited = paused_tasks.future_of(self._halt.root)
        self._stage += awaited is None or awaited is not self._root_awaited
        self._root_awaited = awaited
        return _Moment(next(self._serials), self._stage)

    def _lineage(self, task: Task) -> tuple[Task, ...]:
        if (root := self._halt.root) and task is not root and task not in self._parents:
            self._parents = _parents_under(root)
        lineage = [task]
        while parent := self._parents.get(lineage[-1]):
            lineage.append(parent)
        return tuple(lineage)


def _beside(culprits: list[Setback], escaped: list[Setback]) -> Iterator[Setback]:
    """Of the setbacks that have ended their branches, yield those of a culprit's `gather`."""
    joins = {(each.at.stage, each.tasks[1:2]) for each in {*culprits} & {*escaped}}
    return (each for each in escaped if (each.at.stage, each.tasks[1:2]) in joins)


def _has_failed(task: Task) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)


def _parents_under(root: Task) -> dict[Task, Task]:
    parents: dict[Task, Task] = {}
    unseen = [root]
    while unseen:
        for each in paused_tasks.pause_of(parent := unseen.pop()).futures:
            if isinstance(each, asyncio.Task) and each not in parents and each is not root:
                parents[each] = parent
                unseen.append(each)
    return parents


def with_causes(error: BaseException | None, ends: Container[int] = ()) -> Iterator[BaseException]:
    """Yield an error, those that it was raised from or during, and the members of groups.

    The walk goes no further than the errors whose ids are in `ends`.
    """
    seen, unseen = set[int](), [error]
    while unseen:
        if (each := unseen.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            if id(each) not in ends:
                members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
                unseen += (each.__cause__, each.__context__, *members)
