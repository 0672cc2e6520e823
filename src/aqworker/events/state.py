"""The cluster, as its events show it."""

from collections import OrderedDict

import msgspec

from aqworker.config import units
from aqworker.errors import read
from aqworker.events.views import FINAL, Phase, TaskEvent, TaskState, WorkerState, read_task_event
from aqworker.formats.event_batch import Event


class State:
    """The latest state of each task and worker, built from events that may come in any order.

    It keeps up to `max_tasks` tasks and `max_workers` workers. When it is full, it drops the oldest
    task from the largest of four groups: WAITING tasks, other unfinished ones, successes, and the
    rest. So a flood of successes or of waits pushes out neither failures nor running tasks.
    """

    def __init__(self, max_tasks: int = 10_000, max_workers: int = 1000) -> None:
        self.tasks: dict[str, TaskState] = {}
        """The tasks by job id, in the order in which their first events arrived."""
        self.workers: dict[str, WorkerState] = {}
        """The workers by node name, including those that have gone."""
        self.event_count = 0
        """How many events it has been given since it was made or cleared."""
        self._max_tasks = read("max_tasks", units.count, max_tasks)
        self._max_workers = read("max_workers", units.count, max_workers)
        self._unfinished: OrderedDict[str, None] = OrderedDict()
        self._waiting: OrderedDict[str, None] = OrderedDict()
        self._succeeded: OrderedDict[str, None] = OrderedDict()
        self._others: OrderedDict[str, None] = OrderedDict()
        self._groups = (self._succeeded, self._others, self._waiting, self._unfinished)

    def event(self, event: Event) -> None:
        """Apply an event. A malformed event, or one of an unknown type, is only counted."""
        if typed := read_task_event(event):
            self.add(typed)
        else:
            self.event_count += 1
            self._add_worker(event)

    def add(self, event: TaskEvent) -> None:
        """Like `event`, for a task's event that has been read already."""
        self.event_count += 1
        id = event.uuid
        if (task := self.tasks.get(id)) is None:
            if len(self.tasks) >= self._max_tasks:
                largest = max(self._groups, key=len)
                del self.tasks[largest.popitem(last=False)[0]]
            task = self.tasks[id] = TaskState(event)
        else:
            del self._group_of(task.state)[id]
            task.add(event)
        self._group_of(task.state)[id] = None

    def alive_workers(self) -> list[WorkerState]:
        """Return the workers that are `alive`."""
        return [worker for worker in self.workers.values() if worker.alive]

    def unfinished_tasks(self) -> list[TaskState]:
        """Return the tasks that have not succeeded, failed, been rejected or been revoked."""
        return [self.tasks[id] for id in (*self._unfinished, *self._waiting)]

    def clear(self) -> None:
        """Forget all tasks and workers, and set `event_count` to 0."""
        for table in (self.tasks, self.workers, *self._groups):
            table.clear()
        self.event_count = 0

    def __repr__(self) -> str:
        return f"<State of {len(self.tasks)} tasks and {len(self.workers)} workers>"

    def _group_of(self, phase: Phase) -> OrderedDict[str, None]:
        if phase not in FINAL:
            return self._waiting if phase == "WAITING" else self._unfinished
        return self._succeeded if phase == "SUCCESS" else self._others

    def _add_worker(self, event: Event) -> None:
        try:
            new = msgspec.convert(event, WorkerState)
        except msgspec.ValidationError:
            return
        old = self.workers.pop(new.hostname, new)
        self.workers[new.hostname] = max(new, old, key=lambda each: (each.timestamp, each.clock))
        if len(self.workers) > self._max_workers:
            del self.workers[next(iter(self.workers))]
