"""Having Celery lay out a chain, group or chord, while each message goes out through us.

Left alone, Celery would publish on pooled connections with no confirms, retry unseen, and subscribe
to every result on a connection that nobody here reads.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from celery import Celery, uuid
from celery.canvas import Signature
from celery.result import AsyncResult, ResultSet

from aqworker.integrations.celery.calling.task_meta import TaskMeta, WatchedTask

Publish = Callable[[str, Any, Any, dict[str, Any]], None]
"""Takes a task's name, args, kwargs and options."""
Shape = WatchedTask | list["Shape"]

_WORKFLOWS = ("chain", "group", "chord")
_IGNORED = TaskMeta(unavailable="its task has ignore_result set")


@dataclass
class SentTasks:
    """The tasks behind one handle."""

    id: str
    shape: Shape
    """The task whose result is wanted, or for a group a list of those."""
    earlier: list[WatchedTask] = field(default_factory=list)
    """The steps before those. If one is revoked, Celery says nothing of the later ones."""

    @property
    def wanted(self) -> list[WatchedTask]:
        return list(_leaves(self.shape))

    @property
    def tasks(self) -> list[WatchedTask]:
        return [*self.earlier, *self.wanted]


def as_plain_data(signature: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a signature as plain data, with no app, so that sending changes nothing of it."""
    kwargs = dict(signature.get("kwargs") or {})
    if signature.get("subtask_type") in _WORKFLOWS:
        for key in kwargs.keys() & {"tasks", "header", "body"}:
            if isinstance(part := kwargs[key], Mapping):
                kwargs[key] = as_plain_data(part)
            elif part is not None:
                kwargs[key] = [as_plain_data(each) for each in part]
    options = {
        name: list(value) if isinstance(value, list) else value
        for name, value in (signature.get("options") or {}).items()
        if name != "reply_to"
    }
    return {**signature, "kwargs": kwargs, "options": options}


class InterceptingApp(Celery):
    """An app with another's settings and backend, whose every task hands its message to us."""

    def __init__(self, original: Celery, reply_to: str, publish: Publish) -> None:
        self.original, self.reply_to, self.publish = original, reply_to, publish
        self.parent_id: str | None = None
        """The parent of the call being sent. Celery's chain would not give it to its first step."""
        super().__init__(set_as_current=False, fixups=[])
        self.conf = original.conf

    def send(self, signature: dict[str, Any], options: dict[str, Any]) -> SentTasks:
        self.set_current()  # for this thread alone. A nested signature has no other app
        self.parent_id = options.get("parent_id")
        result = Signature.from_dict(signature, app=self).apply_async(**options)
        earlier: dict[str, WatchedTask] = {}
        return SentTasks(result.id, _shape_of(result, earlier), list(earlier.values()))

    @property
    def tasks(self) -> Any:
        return _Tasks(self)

    @property
    def backend(self) -> Any:
        return self.original.backend

    @property
    def thread_oid(self) -> str:
        return self.reply_to

    def producer_or_acquire(self, producer: object = None) -> Any:
        return contextlib.nullcontext()


@dataclass
class _Tasks:
    app: InterceptingApp

    def __getitem__(self, name: str) -> "_Task":
        return _Task(self.app, name)


@dataclass
class _Task:
    app: InterceptingApp
    name: str

    def apply_async(self, args: Any = None, kwargs: Any = None, **options: Any) -> "_Result":
        result = self.AsyncResult(options.get("task_id") or uuid())
        if options.get("ignore_result") is not None:
            result.ignored = options["ignore_result"]
        options.update(task_id=result.id, ignore_result=result.ignored, reply_to=self.app.reply_to)
        options["parent_id"] = options.get("parent_id") or self.app.parent_id
        self.app.original.set_current()  # for the application's handlers of the publish signals
        try:
            self.app.publish(self.name, args, kwargs, options)
        finally:
            self.app.set_current()
        return result

    def AsyncResult(self, id: str) -> "_Result":
        result = _Result(id, app=self.app)
        task = self.app.original.tasks.get(self.name)
        result.ignored = bool(task and task.ignore_result)
        return result


class _Result(AsyncResult):  # type: ignore[type-arg]
    """Only names a task. It never listens to the backend."""

    def then(self, *args: Any, **kwargs: Any) -> Any:
        return None

    def __del__(self) -> None:
        pass


def _shape_of(result: Any, earlier: dict[str, WatchedTask]) -> Shape:
    """Also add the steps that lead to a result to `earlier`."""
    step = result.parent
    while step is not None:
        for each in _leaves(_members(step, earlier)):
            earlier.setdefault(each.id, WatchedTask(each.id))
        step = step.parent
    return _members(result, earlier)


def _members(result: Any, earlier: dict[str, WatchedTask]) -> Shape:
    if isinstance(result, ResultSet):
        return [_shape_of(each, earlier) for each in result.results or ()]
    return WatchedTask(result.id, _IGNORED if result.ignored else TaskMeta())


def _leaves(shape: Shape) -> Iterator[WatchedTask]:
    if isinstance(shape, WatchedTask):
        yield shape
    else:
        for each in shape:
            yield from _leaves(each)
