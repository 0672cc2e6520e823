"""Telling whether a job can only wait, by looking at the asyncio tasks that it has started.

A job may wait for an approval in one branch, while another is still on its way to the step that
asks for the approval. Suspending the job then would leave it waiting for ever.
"""

import asyncio
import math
from contextvars import Context
from typing import Any, NamedTuple

from aqworker.context import CurrentJob, running_job
from aqworker.durable import paused_tasks
from aqworker.durable.paused_tasks import Pause, Task


class Turn(asyncio.Future[None]):
    """What a durable call awaits while only the journal can let it go on."""


class ReplayHold(Turn):
    """What a call awaits on a replay, until the task cancels it as it did before."""

    @classmethod
    async def at_most(cls, seconds: float) -> None:
        hold = cls()
        timer = hold.get_loop().call_later(seconds, hold._release)
        try:
            await hold
        finally:
            timer.cancel()

    def _release(self) -> None:
        if not self.done():
            self.set_result(None)


class Activity(NamedTuple):
    """The asyncio tasks of a job that may go on without a new outcome from its journal."""

    foreground: list[Task]
    """At work, and awaited by the job's own task, directly or through others."""
    background: list[Task]
    """At work, and not awaited. A heartbeat is one, and so is a library's connection reader."""
    deadline: float
    """When the first timeout around its waiting calls expires, unless that call is a ReplayHold."""
    awaits_cancellation: bool
    """Whether it has a ReplayHold, and a timeout or foreground work that may soon cancel that."""


_Question = tuple[Task | None, asyncio.Future[Activity]]
_questions: dict[asyncio.AbstractEventLoop, dict[CurrentJob | None, list[_Question]]] = {}


def activity(job: CurrentJob, root: Task | None) -> asyncio.Future[Activity]:
    """Jobs that ask together share one pass over the loop's tasks."""
    if (loop := asyncio.get_running_loop()) not in _questions:
        loop.call_soon(_answer, loop, context=Context())
    answer: asyncio.Future[Activity] = loop.create_future()
    _questions.setdefault(loop, {}).setdefault(job, []).append((root, answer))
    return answer


def _answer(loop: asyncio.AbstractEventLoop) -> None:
    questions = _questions.pop(loop)
    tasks: dict[CurrentJob | None, set[Task]] = {job: set() for job in questions}
    for task in asyncio.all_tasks(loop):
        if (job := paused_tasks.context_of(task).get(running_job)) in tasks:
            tasks[job].add(task)
    for job, asked in questions.items():
        for root, answer in asked:
            if not answer.done():
                answer.set_result(_survey(root, tasks[job]))


def _survey(root: Task | None, tasks: set[Task]) -> Activity:
    pauses = {task: paused_tasks.pause_of(task, tasks) for task in tasks}
    idle = {task for task in tasks if _only_waits(pauses[task].futures, tasks)}
    blocks = {task: paused_tasks.blocks_around(task) for task in idle}
    held = {id(block) for each in blocks.values() for block in each}
    busy = {task for task in tasks - idle if id(paused_tasks.wanted_lock(task)) not in held}
    needed = _awaited_by(root, pauses)
    foreground = busy & needed
    awaits_cancellation, first = bool(foreground) and ReplayHold in map(type, needed), math.inf
    for task in idle:
        deadline = min([pauses[task].deadline, *map(paused_tasks.deadline_of, blocks[task])])
        kinds = set(map(type, _awaited_by(task, pauses))) if deadline < math.inf else set()
        if ReplayHold in kinds:
            awaits_cancellation = True
        elif Turn in kinds:
            first = min(first, deadline)
    return Activity(list(foreground), list(busy - needed), first, awaits_cancellation)


def _awaited_by(task: Task | None, pauses: dict[Task, Pause]) -> set[object]:
    """Return a task and all that it awaits, directly or through other tasks."""
    found: set[object] = set()
    unseen: list[Any] = [task]
    while unseen:
        if (each := unseen.pop()) not in found:
            found.add(each)
            unseen += pauses[each].futures if each in pauses else ()
    return found


def _only_waits(futures: list[asyncio.Future[Any]], siblings: set[Task]) -> bool:
    return bool(futures) and all(isinstance(f, Turn) or f in siblings for f in futures)
