"""Work that is ready to be enqueued: one call, a chain of them, or a group."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from msgspec import Raw

from aqworker.client import Client, lanes
from aqworker.client.options import CallOptions, CheckedOptions, read_transaction
from aqworker.client.plans import Draft, Plan, only_transaction
from aqworker.config import names
from aqworker.context import running_job
from aqworker.drivers.transaction import Transaction
from aqworker.errors import InvalidArgument
from aqworker.formats import message
from aqworker.formats.codec import Arguments
from aqworker.formats.message import Cohort, Flow, Hop, Join, Message, Step
from aqworker.jobs import FindCodec, GroupJob, Job
from aqworker.workflows import steps
from aqworker.workflows.planner import Planner

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
X_contra = TypeVar("X_contra", contravariant=True)

MAX_DEPTH = 50
MAX_STEPS = 1000


@dataclass(frozen=True, slots=True)
class TaskRef:
    """What a sender knows about a task. Where something is None, the app's setting applies."""

    client: Client
    find_codec: FindCodec
    name: str
    track: str
    queue: str | None = None
    ignore_result: bool | None = None
    limited: bool | None = None
    hide_arguments: bool = False


class Follower(Protocol[X_contra, P, R_co]):
    """A task, or a task with options, whose first parameter takes an X."""

    def call(self, x: X_contra, /, *args: P.args, **kwargs: P.kwargs) -> "Call[R_co]": ...

    def _following(self, args: Sequence[object], kwargs: Mapping[str, object]) -> "Call[R_co]": ...


class Work(ABC, Generic[R_co]):
    """Anything that can be enqueued, scheduled, followed by a task or put in a group."""

    __slots__ = ()

    _depth = 0

    def then(self, task: Follower[R_co, P, R], /, *args: P.args, **kwargs: P.kwargs) -> "Chain[R]":
        """Run a task afterwards, with this work's result as its first argument."""
        return self._followed_by(_following(task, args, kwargs))

    def _followed_by(self, step: "Call[R]") -> "Chain[R]":
        return Chain(self, (step,))

    @property
    @abstractmethod
    def _client(self) -> Client | None:
        """None only for a group that holds no call."""

    @abstractmethod
    def _plan(self, planner: Planner, hops: list[Hop], within: list[Flow]) -> Callable[[], Any]:
        """Add this work to a plan, and return what makes its handle once that has been sent."""

    @abstractmethod
    def _calls(self) -> Iterator["Call[Any]"]:
        """Yield every call in it, error tasks included."""

    @abstractmethod
    def _least_wait(self, before: float = 0) -> float:
        """Return the seconds until its last call can start. Refuse one that would expire first."""

    def _constant(self) -> Raw | None:
        """Return the result, if it takes no task to get it."""
        return None

    @abstractmethod
    def _transactions(self) -> Iterator[Transaction | None]:
        """Yield the option `transaction` of each of its parts."""


class _Workflow(Work[R_co]):
    """Work that is made of other work."""

    _transaction: Transaction | None = None

    def options(self, *, transaction: object | None) -> Self:
        """Return the same workflow, to be run if and only if a transaction commits.

        A transaction that is given to any part of a workflow holds for the whole of it.
        """
        changed = copy.copy(self)
        changed._transaction = read_transaction(transaction)
        return changed

    @abstractmethod
    def _parts(self) -> Sequence[Work[Any] | None]: ...

    def _calls(self) -> Iterator["Call[Any]"]:
        for part in filter(None, self._parts()):
            yield from part._calls()

    def _transactions(self) -> Iterator[Transaction | None]:
        yield self._transaction
        for part in filter(None, self._parts()):
            yield from part._transactions()

    async def _enqueue(self) -> Any:
        if (client := self._client) is None:
            return self._plan(Planner(None), [], [])()
        self._least_wait()
        planner = Planner(client)
        planner.plan.transaction = only_transaction(self._transactions())
        if isinstance(self, Group) and client.settings.store is not None:
            planner.cohort = Cohort(planner.new_id(), size=0)
        handle = self._plan(planner, [], [])
        await client.send(planner.finish())
        return handle()


class Call(Work[R_co]):
    """A task with its arguments, from `task.call(...)`. The arguments are checked and copied."""

    __slots__ = ("_arguments", "_options", "_task")

    def __init__(self, ref: TaskRef, arguments: Arguments, options: CheckedOptions) -> None:
        self._task = ref
        self._arguments = arguments
        self._options = options

    def options(self, **options: Unpack[CallOptions]) -> "Call[R_co]":
        """Return the same call with these options added."""
        return Call(self._task, self._arguments, self._options.merged(options))

    def on_error(
        self, task: Follower[steps.StepFailure, P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> "Chain[R_co]":
        """Run a task, with a `StepFailure` as its first argument, if this fails for good."""
        return Chain(None, (self,), _following(task, args, kwargs))

    async def enqueue(self) -> Job[R_co]:
        """Start a job, and return once the broker has it. Raises EnqueueFailed otherwise."""
        draft = self._draft(message.new_id())
        await self._task.client.send(Plan([draft], transaction=self._options.transaction))
        return self._job(draft)

    def enqueue_sync(self) -> Job[R_co]:
        """Like `enqueue`, for code that cannot await. It blocks the calling thread."""
        return self._task.client.run_sync(self.enqueue)

    def __repr__(self) -> str:
        return f"<Call of {self._task.name}>"

    def __str__(self) -> str:
        return self._task.name

    @property
    def _client(self) -> Client:
        return self._task.client

    def _followed_by(self, step: "Call[R]") -> "Chain[R]":
        return Chain(None, (self, step))

    def _plan(self, planner: Planner, hops: list[Hop], within: list[Flow]) -> Callable[[], Any]:
        draft = self._draft(planner.new_id())
        planner.start(draft, hops, within)
        if not hops:
            planner.count_in(draft.message)
        return lambda: self._job(draft)

    def _calls(self) -> Iterator["Call[Any]"]:
        yield self

    def _transactions(self) -> Iterator[Transaction | None]:
        yield self._options.transaction

    def _least_wait(self, before: float = 0) -> float:
        return self._options.start_after(before, self._task.name)

    def _job(self, sent: Draft, queues: Iterable[str] = ()) -> Job[R_co]:
        return Job(sent.message.id, self._task.client, self._task.find_codec, sent, queues)

    def _draft(self, id: str) -> Draft:
        ref, options = self._task, self._options
        client, settings = ref.client, ref.client.settings
        if ref.limited or options.unique:
            client.require_store(f"{ref.name}: {'unique' if options.unique else 'a Limit'}")
        if options.unique_for and options.unique is None:
            raise InvalidArgument(
                f"{ref.name}: unique_for needs a key. Give the option 'unique' too"
            )
        if options.limit_key is not None and ref.limited is False:
            raise InvalidArgument(f"{ref.name} has no Limit, so limit_key would mean nothing")
        queue, priority = client.router.route(
            ref.name, options.queue or ref.queue, options.priority
        )
        ignore = settings.task_ignore_result if ref.ignore_result is None else ref.ignore_result
        # The record of a job is what keeps its id or its key taken.
        claims = options.unique is not None or bool(options.id and settings.store)
        now = time.time()
        delay = max(0, options.eta.timestamp() - now) if options.eta else options.countdown or 0
        expires = options.expires
        if expires is not None:
            expires = expires.timestamp() if isinstance(expires, datetime) else now + expires
        envelope = Message(
            v=message.VERSION,
            id=options.id or id,
            token=message.new_id() if options.id else "",
            task=ref.name,
            args=self._arguments.args,
            kwargs=self._arguments.kwargs,
            sent=now,
            eta=now + delay if delay else None,
            expires=expires,
            stamps=options.stamps,
            tracked=claims or not ignore,
            priority=priority,
            unique=options.unique and names.digest(ref.name, options.unique),
            unique_for=options.unique_for or 0,
            queue=queue if claims else None,
            limit_key=options.limit_key,
            hidden=ref.hide_arguments,
        )
        if parent := running_job.get():
            envelope.root, envelope.parent = parent.root_id, parent.id
            envelope.depth = parent._message.depth + 1
        return Draft(envelope, lanes.lane(queue, ref.track, priority), delay)


class Chain(_Workflow[R_co]):
    """Steps that run one after another, each given the result of the one before."""

    def __init__(
        self, head: Work[Any] | None, steps: tuple[Call[Any], ...], handler: Call[Any] | None = None
    ) -> None:
        self._head, self._steps, self._handler = head, steps, handler
        self._depth = _nest([head] if head else [])
        _same_app([*([head] if head else []), steps[0], steps[-1], *([handler] if handler else [])])
        if len(steps) > MAX_STEPS:
            raise InvalidArgument(f"a chain can have at most {MAX_STEPS} steps")

    def on_error(
        self, task: Follower[steps.StepFailure, P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> "Chain[R_co]":
        """Run a task, with a `StepFailure` as its first argument, if any step so far fails."""
        _no_handler_yet(self._handler)
        return self._with(self._steps, _following(task, args, kwargs))

    async def enqueue(self) -> Job[R_co]:
        """Start the chain. The job is that of its last step, and fails if any step does."""
        job: Job[R_co] = await self._enqueue()
        return job

    def enqueue_sync(self) -> Job[R_co]:
        """Like `enqueue`, for code that cannot await. It blocks the calling thread."""
        return self._client.run_sync(self.enqueue)

    def __str__(self) -> str:
        return " | ".join(map(str, [*([self._head] if self._head else []), *self._steps]))

    @property
    def _client(self) -> Client:
        return self._steps[0]._client

    def _parts(self) -> Sequence[Work[Any] | None]:
        return [self._head, *self._steps, self._handler]

    def _with(self, steps: tuple[Call[Any], ...], handler: Call[Any] | None) -> "Chain[Any]":
        chain: Chain[Any] = Chain(self._head, steps, handler)
        chain._transaction = self._transaction
        return chain

    def _least_wait(self, before: float = 0) -> float:
        for part in filter(None, [self._head, *self._steps]):
            before = part._least_wait(before)
        return before

    def _followed_by(self, step: Call[R]) -> "Chain[R]":
        return Chain(self, (step,)) if self._handler else self._with((*self._steps, step), None)

    def _plan(self, planner: Planner, hops: list[Hop], within: list[Flow]) -> Callable[[], Any]:
        drafts = [step._draft(planner.new_id()) for step in self._steps]
        if self._head and any(call._task.hide_arguments for call in self._head._calls()):
            drafts[0].message.hidden = True  # whichever member of a group ends last
        last = drafts[-1]
        within = [_flow(planner, last.message.id, last.message.task, self._handler), *within]
        if not hops:
            planner.count_in(last.message, within[0])
        pairs = list(zip(drafts, self._steps, strict=True))
        later = pairs if self._head else pairs[1:]
        steps = [planner.later(draft, call._options.countdown, within) for draft, call in later]
        if self._head is None:
            planner.start(drafts[0], [*steps, *hops], within)
        elif (result := self._head._constant()) is not None:
            planner.start_with(steps[0], result, [*steps[1:], *hops])
        else:
            self._head._plan(planner, [*steps, *hops], within)
        if later:
            planner.plan.promised.append(last)
        return lambda: self._steps[-1]._job(last, planner.queues[last.message.id])


class Group(_Workflow[list[R]]):
    """Members that run side by side. Its result is the list of theirs, in order."""

    def __init__(self, members: Sequence[Work[R]], handler: Call[Any] | None = None) -> None:
        for member in members:
            if not isinstance(member, Work):
                raise InvalidArgument(
                    f"a group takes calls such as task.call(...), not {type(member).__name__}"
                )
        self._members, self._handler = members, handler
        self._depth = _nest(members)
        self._app = _same_app([*members, *([handler] if handler else [])])
        self._is_constant = all(member._constant() is not None for member in members)

    def on_error(
        self, task: Follower[steps.StepFailure, P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Self:
        """Run a task, once, with a `StepFailure` as its first argument, if any member fails."""
        _no_handler_yet(self._handler)
        handled = type(self)(self._members, _following(task, args, kwargs))
        handled._transaction = self._transaction
        return handled

    async def enqueue(self) -> GroupJob[R]:
        """Start every member."""
        job: GroupJob[R] = await self._enqueue()
        return job

    def enqueue_sync(self) -> GroupJob[R]:
        """Like `enqueue`, for code that cannot await. It blocks the calling thread."""
        if self._app is None:
            job: GroupJob[R] = self._plan(Planner(None), [], [])()
            return job
        return self._app.run_sync(self.enqueue)

    def __str__(self) -> str:
        return f"group of {len(self._members)}"

    @property
    def _client(self) -> Client | None:
        return self._app

    def _parts(self) -> Sequence[Work[Any] | None]:
        return [*self._members, self._handler]

    def _least_wait(self, before: float = 0) -> float:
        return max((member._least_wait(before) for member in self._members), default=before)

    def _constant(self) -> Raw | None:
        if not self._is_constant:
            return None
        return steps.as_list([bytes(member._constant() or b"") for member in self._members])

    def _plan(self, planner: Planner, hops: list[Hop], within: list[Flow]) -> Callable[[], Any]:
        id, members = planner.new_id(), self._members
        if self._handler is not None:
            self._handler._client.require_store("a group's on_error")
            within = [_flow(planner, id, None, self._handler), *within]
        known = {
            at: raw for at, each in enumerate(members) if (raw := each._constant()) is not None
        }
        if fans_in := bool(hops) and not self._is_constant:
            planner.gather(id, steps.Gathering(steps.VERSION, len(members), known, hops))
        expected = len(members) - len(known)
        shown = fans_in and isinstance(hops[0], Step)
        handles = [
            member._plan(planner, [Join(id, at, expected, shown)] if fans_in else [], within)
            for at, member in enumerate(members)
        ]
        return lambda: GroupJob([handle() for handle in handles], self._app)


@overload
def group(members: Iterable[Work[R]], /) -> Group[R]: ...
@overload
def group(*members: Work[R]) -> Group[R]: ...
def group(*members: Any) -> Group[Any]:
    """Run calls, chains or groups side by side. Follow it with `.then(task)` to fan in."""
    several = len(members) == 1 and isinstance(members[0], Iterable)
    return Group(list(members[0] if several else members))


async def enqueue_all(
    client: Client, calls: Sequence[Call[R]], given: Transaction | None
) -> list[Job[R]]:
    for call in calls:
        if not isinstance(call, Call):
            raise InvalidArgument(
                f"enqueue_many takes calls such as task.call(...), not {type(call).__name__}"
            )
        if call._client is not client:
            raise InvalidArgument(f"the task {call} belongs to another app")
    named = [call._options.transaction or given for call in calls]
    if (transaction := only_transaction([given, *named])) and not all(named):
        raise InvalidArgument(
            "enqueue_many got calls with a transaction and calls without. Enqueue them apart, "
            "or give one for all, as in enqueue_many(calls, transaction=...)"
        )
    drafts = [call._draft(message.new_id()) for call in calls]
    await client.send(Plan(drafts, transaction=transaction))
    return [call._job(draft) for call, draft in zip(calls, drafts, strict=True)]


def _following(task: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Call[Any]:
    if not hasattr(task, "_following"):
        raise InvalidArgument(
            f"give the task itself, as in .then(task, other_argument), not {type(task).__name__}"
        )
    call: Call[Any] = task._following(args, kwargs)
    return call


def _flow(planner: Planner, id: str, task: str | None, handler: Call[Any] | None) -> Flow:
    if handler is None:
        return Flow(id, task)
    draft = handler._draft(planner.new_id())
    alone = [Flow(draft.message.id, draft.message.task)]
    return Flow(id, task, planner.later(draft, handler._options.countdown, alone))


def _no_handler_yet(handler: Call[Any] | None) -> None:
    if handler is not None:
        raise InvalidArgument(f"this already has the error task {handler}")


def _nest(parts: Sequence[Work[Any]]) -> int:
    if (depth := 1 + max((part._depth for part in parts), default=0)) > MAX_DEPTH:
        raise InvalidArgument(f"a workflow can be nested at most {MAX_DEPTH} deep")
    return depth


def _same_app(parts: Sequence[Work[Any]]) -> Client | None:
    clients = {part._client for part in parts} - {None}
    if len(clients) > 1:
        raise InvalidArgument("the tasks of a workflow must all belong to one app")
    return clients.pop() if clients else None
