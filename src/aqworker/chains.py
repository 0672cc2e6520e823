"""Work that is made of other work, and its first kind: a chain."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, overload

from msgspec import Raw

from aqworker.calls import Call, Follower, OpenCall, P, R, R_co, Work, read_follower
from aqworker.client import Client
from aqworker.client.options import read_transaction
from aqworker.client.plans import only_transaction
from aqworker.drivers.transaction import Transaction
from aqworker.errors import InvalidArgument
from aqworker.formats.message import Flow, Hop, Step
from aqworker.formats.outline import CallShape, ChainShape, GroupShape
from aqworker.formats.records import GROUP
from aqworker.jobs import Job
from aqworker.list_jobs import EndedJob, idle_client
from aqworker.workflows import steps
from aqworker.workflows.planner import Layout, Planner

MAX_DEPTH = 50
MAX_STEPS = 1000


class Workflow(Work[R_co]):
    """Parts, and perhaps an error task. Once it has been built, it changes only in copies."""

    _parts: Sequence[Work[Any]]
    _handler: Call[Any] | None = None
    _transaction: Transaction | None = None
    _app: Client | None = None
    _is_constant = True
    _depth = 1

    def options(self, *, transaction: object | None) -> Self:
        """Return the same workflow, to be run if and only if a transaction commits.

        A transaction that is given to any part of a workflow holds for the whole of it.
        """
        changed = copy.copy(self)
        changed._transaction = read_transaction(transaction)
        return changed

    @abstractmethod
    async def enqueue(self) -> object: ...

    @property
    def _client(self) -> Client | None:
        return self._app

    def _admit(self, part: Work[Any]) -> None:
        self._require_same_app(part)
        self._is_constant &= part._constant() is not None
        self._depth = max(self._depth, 1 + part._depth)
        if self._depth > MAX_DEPTH:
            raise InvalidArgument(f"a workflow can be nested at most {MAX_DEPTH} deep")

    def _require_same_app(self, part: Work[Any]) -> None:
        self._app = self._app or part._client
        if part._client not in (None, self._app):
            raise InvalidArgument("the tasks of a workflow must all belong to one app")

    def _handled_by(
        self, task: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Self:
        if self._handler is not None:
            raise InvalidArgument(f"this already has the error task {self._handler}")
        if not isinstance(handler := read_follower("on_error", task, args, kwargs), Call):
            raise InvalidArgument("on_error() takes a task or one call, not a chain or a group")
        handled = copy.copy(self)
        handled._handler = handler
        handled._require_same_app(handler)
        return handled

    def _calls(self) -> Iterator[Call[Any]]:
        for part in filter(None, [*self._parts, self._handler]):
            yield from part._calls()

    def _transactions(self) -> Iterator[Transaction | None]:
        yield self._transaction
        for part in filter(None, [*self._parts, self._handler]):
            yield from part._transactions()

    def _flow(self, planner: Planner, id: str, task: str | None) -> tuple[Flow, CallShape | None]:
        """Return also the shape of the error task."""
        if (handler := self._handler) is None:
            return Flow(id, task), None
        number, countdown = planner.numbering.next_number, handler._options.countdown
        draft = handler._draft(planner.new_id())
        alone = [Flow(draft.message.id, draft.message.task)]
        step = planner.step(handler._hop, draft, countdown, alone)
        return Flow(id, task, step), planner.numbering.shape_of(draft, countdown, number)

    async def _enqueue(self, planner: Planner) -> Any:
        wait = self._least_wait()
        planner.plan.transaction = only_transaction(self._transactions())
        layout = self._plan(planner, [], [])
        if self._app is not None:
            await self._app.send(planner.finish(layout, wait))
        return layout.handle()

    def _enqueue_sync(self) -> Any:
        return (self._app or idle_client()).run_sync(self.enqueue)


class Chain(Workflow[R_co]):
    """Parts that run one after another. A task is given the result of the part before it."""

    def __init__(self, first: Work[R_co]) -> None:
        self._parts = [first]
        self._admit(first)

    @overload
    def on_error(self, call: Call[object], /) -> "Chain[R_co]": ...
    @overload
    def on_error(
        self, task: Follower[steps.StepFailure, P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> "Chain[R_co]": ...
    def on_error(self, task: object, /, *args: object, **kwargs: object) -> "Chain[R_co]":
        """If a step so far fails, run a call, or a task with a `StepFailure` as first argument."""
        return self._handled_by(task, args, kwargs)

    async def enqueue(self) -> Job[R_co]:
        """Start the chain. The job is that of its last step, and fails if any step does.

        If the chain ends in a group, the job's result is the list of the members' results.
        """
        job: Job[R_co] = await self._enqueue(Planner(self._app))
        return job

    def enqueue_sync(self) -> Job[R_co]:
        """Like `enqueue`, for code that cannot await. It blocks the calling thread."""
        job: Job[R_co] = self._enqueue_sync()
        return job

    def __str__(self) -> str:
        return " | ".join(map(str, self._parts))

    @property
    def _last(self) -> Work[R_co]:
        return self._parts[-1]._last

    def _as_chain(self) -> "Chain[R_co]":
        """An error task is only for the steps before it."""
        return Chain(self) if self._handler else self

    def _followed_by(self, part: Work[R]) -> "Chain[R]":
        if len(self._parts) + isinstance(self._parts[0], Call) > MAX_STEPS:
            raise InvalidArgument(f"a chain can have at most {MAX_STEPS} steps")
        longer: Chain[Any] = copy.copy(self)
        longer._parts = [*self._parts, part]
        longer._admit(part)
        return longer

    def _least_wait(self, before: float = 0) -> float:
        for part in self._parts:
            before = part._least_wait(before)
        return before

    def _constant(self) -> Raw | None:
        return self._last._constant() if self._is_constant else None

    def _decode(self, result: Raw) -> R_co:
        return self._last._decode(result)

    def _plan(
        self, planner: Planner, hops: list[Hop], within: list[Flow], ends: str | None = None
    ) -> Layout:
        if not ends and (constant := self._constant()) is not None:
            return Layout([], lambda: EndedJob(constant, self._app), GroupShape())
        number = None if ends else planner.numbering.next_number
        id = ends or planner.new_id()
        task = str(self._last) if isinstance(self._last, Call) else GROUP
        flow, on_error = self._flow(planner, id, task)
        within = [flow, *within]
        *earlier, last = self._parts_to_run()
        routes, handle, shape = last._plan(planner, hops, within, id)
        shapes = [shape]
        for part in reversed(earlier):
            following = planner.entrance(routes)
            if type(step := following[0]) is Step and not isinstance(part, Call):
                # Whichever member of a group ends last, the step gets the results of them all.
                step.message.hidden |= any(call._task.hide_arguments for call in part._calls())
            routes, _, shape = part._plan(planner, following, within)
            shapes.append(shape)
        if not ends:
            planner.promise(id, has_handle=not hops)
        parts = tuple(reversed(shapes))
        return Layout(routes, handle, ChainShape(number=number, parts=parts, on_error=on_error))

    def _parts_to_run(self) -> list[Work[Any]]:
        """An empty group has no step to pass its result on, so the next part gets that now."""
        parts: list[Work[Any]] = []
        for part in self._parts:
            if parts and (constant := parts[-1]._constant()) is not None:
                parts[-1] = part.given(constant) if isinstance(part, OpenCall) else part
            else:
                parts.append(part)
        return parts
