"""Groups: work whose members run side by side."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, overload

import msgspec
from msgspec import Raw

from aqworker.calls import Call, Follower, OpenCall, P, R, Work
from aqworker.chains import Workflow
from aqworker.errors import InvalidArgument, TaskFailed
from aqworker.formats.codec import read_plain
from aqworker.formats.codec.expected import expected
from aqworker.formats.message import Cohort, Finish, Flow, Hop
from aqworker.formats.outline import GroupShape, Shape
from aqworker.group_jobs import GroupJob
from aqworker.list_jobs import list_job
from aqworker.workflows import failing, steps
from aqworker.workflows.planner import Layout, Planner

_split = msgspec.json.Decoder(list[Raw]).decode


class Group(Workflow[list[R]]):
    """Members that run side by side. Its result is the list of theirs, in order."""

    def __init__(self, members: Sequence[Work[R]], return_exceptions: bool = False) -> None:
        self._parts, self._return_exceptions = members, return_exceptions
        for member in members:
            if not isinstance(member, Work):
                raise InvalidArgument(
                    f"a group takes calls such as task.call(...), not {type(member).__name__}"
                )
            self._admit(member)

    @overload
    def on_error(self, call: Call[object], /) -> Self: ...
    @overload
    def on_error(
        self, task: Follower[steps.StepFailure, P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Self: ...
    def on_error(self, task: object, /, *args: object, **kwargs: object) -> Self:
        """If the group fails, run a call, or a task with a `StepFailure` as first argument, once.

        Any member's failure fails the group, unless the group has `return_exceptions`.
        """
        return self._handled_by(task, args, kwargs)

    async def enqueue(self) -> GroupJob[R]:
        """Start every member."""
        planner = Planner(self._app)
        if self._app is not None and self._app.has_store:
            planner.cohort = Cohort(planner.id, size=0)
        job: GroupJob[R] = await self._enqueue(planner)
        return job

    def enqueue_sync(self) -> GroupJob[R]:
        """Like `enqueue`, for code that cannot await. It blocks the calling thread."""
        job: GroupJob[R] = self._enqueue_sync()
        return job

    def __str__(self) -> str:
        return f"group of {len(self._parts)}"

    def _least_wait(self, before: float = 0) -> float:
        return max((member._least_wait(before) for member in self._parts), default=before)

    def _constant(self) -> Raw | None:
        if not self._is_constant:
            return None
        return steps.as_list([bytes(member._constant() or b"") for member in self._parts])

    def _decode(self, result: Raw) -> list[R]:
        try:
            pairs = list(zip(self._parts, _split(result), strict=True))
        except ValueError:
            raise InvalidArgument(f"its result is not that of a {self}") from None
        return [read_plain(raw) if failing.is_failure(raw) else m._decode(raw) for m, raw in pairs]

    def _check_follower(self, follower: OpenCall[Any]) -> None:
        codec = follower._task.find_codec(follower._task.name)
        if not (self._return_exceptions and codec):
            return
        parameter = codec.parameters()[0]
        if (hint := expected(parameter.annotation)).inside(list).each.rules_out(TaskFailed):
            raise InvalidArgument(
                f"{follower}: the parameter {parameter.name!r} must be {hint}, but a group with "
                "return_exceptions can put a TaskFailed in it. Write list[... | TaskFailed]"
            )

    def _plan(
        self, planner: Planner, hops: list[Hop], within: list[Flow], ends: str | None = None
    ) -> Layout:
        if ends is None:
            return self._plan_members(planner, hops, within)
        shape: Shape
        if constant := self._constant():
            routes, shape = [[Finish(ends, constant), *hops]], GroupShape()
        else:
            routes, _, shape = self._plan_members(planner, [Finish(ends), *hops], within)
        job = planner.stand_in(ends, within)
        return Layout(routes, lambda: list_job(job, planner, self._decode), shape)

    def _plan_members(self, planner: Planner, hops: list[Hop], within: list[Flow]) -> Layout:
        number, on_error = planner.numbering.next_number, None
        id = planner.new_id()
        if self._handler is not None and not self._is_constant:
            self._handler._client.require_store("a group's on_error")
            flow, on_error = self._flow(planner, id, None)
            within = [flow, *within]
        constants = [member._constant() for member in self._parts]
        slots = planner.fan_in(id, constants, hops, within, self._return_exceptions)
        layouts, catches = [], self._return_exceptions
        with planner.numbering.members(len(self._parts)) as members:
            for member, slot in zip(self._parts, slots, strict=True):
                # Outside any workflow, members are ordinary jobs, and the handle does the catching.
                catch = [planner.catch(slot)] if catches and within else []
                layouts.append(member._plan(planner, [slot] if slot else [], [*catch, *within]))
                members.add(layouts[-1].shape)
        shape = GroupShape(
            number=number,
            first=members.first,
            kinds=tuple(members.kinds),
            runs=tuple(members.runs),
            on_error=on_error,
            catches=catches,
        )
        routes = [route for layout in layouts for route in layout.routes]
        handles = [layout.handle for layout in layouts]
        return Layout(
            routes, lambda: GroupJob([each() for each in handles], self._app, catches), shape
        )


@overload
def group(
    members: Iterable[Work[R]], /, *, return_exceptions: Literal[False] = False
) -> Group[R]: ...
@overload
def group(members: Iterable[Work[R]], /, *, return_exceptions: bool) -> Group[R | TaskFailed]: ...
@overload
def group(*members: Work[R], return_exceptions: Literal[False] = False) -> Group[R]: ...
@overload
def group(*members: Work[R], return_exceptions: bool) -> Group[R | TaskFailed]: ...
def group(*members: Any, return_exceptions: bool = False) -> Group[Any]:
    """Run calls, chains or groups side by side. Follow it with `.then(task)` to fan in.

    With `return_exceptions`, a member that fails, is revoked, expires or is purged does not fail
    the group. A TaskFailed takes the place of its result.
    """
    if not isinstance(return_exceptions, bool):
        raise InvalidArgument(f"return_exceptions must be True or False, not {return_exceptions!r}")
    several = len(members) == 1 and isinstance(members[0], Iterable)
    return Group(list(members[0] if several else members), return_exceptions)
