"""Work that is ready to be enqueued, and its simplest kind: one call."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, cast, overload

from msgspec import Raw

from aqworker.client import Client, lanes
from aqworker.client.options import NO_OPTIONS, CallOptions, CheckedOptions
from aqworker.client.plans import Draft, Plan, only_transaction
from aqworker.client.waiting import stuck_behind
from aqworker.config import names
from aqworker.context import running_job
from aqworker.drivers.transaction import Transaction
from aqworker.errors import InvalidArgument
from aqworker.formats import message, outline
from aqworker.formats.codec import Arguments, read_plain
from aqworker.formats.message import Caller, Flow, Hop, Keys, Message, Report, Start, Step
from aqworker.jobs import FindCodec, Job
from aqworker.workflows import callers, resuming, sending, steps
from aqworker.workflows.planner import Layout, Planner

if TYPE_CHECKING:
    from aqworker.chains import Chain

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
X_contra = TypeVar("X_contra", contravariant=True)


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
    batched: bool = False


class Follower(Protocol[X_contra, P, R_co]):
    """A task, or a task with options, whose first parameter takes an X."""

    def call(self, x: X_contra, /, *args: P.args, **kwargs: P.kwargs) -> "Call[R_co]": ...

    def _following(self, args: Sequence[object], kwargs: Mapping[str, object]) -> "Call[R_co]": ...


class Work(ABC, Generic[R_co]):
    """Anything that can be enqueued, scheduled, put in a chain or a group, or given to `run`."""

    __slots__ = ()

    _depth = 0

    @overload
    def then(self, work: "Work[R]", /) -> "Chain[R]": ...
    @overload
    def then(
        self, task: Follower[R_co, P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> "Chain[R]": ...
    def then(self, task: object, /, *args: object, **kwargs: object) -> "Chain[Any]":
        """Run something afterwards.

        A task gets this work's result as its first argument, and then `args` and `kwargs`.
        A call, a chain or a group has its arguments already, and ignores the result.
        """
        following = read_follower("then", task, args, kwargs)
        if isinstance(following, OpenCall):
            self._last._check_follower(following)
        return self._as_chain()._followed_by(following)

    def _as_chain(self) -> "Chain[R_co]":
        from aqworker.chains import Chain  # which is itself a kind of Work

        return Chain(self)

    @property
    @abstractmethod
    def _client(self) -> Client | None:
        """None only for work that holds no call."""

    @property
    def _last(self) -> "Work[R_co]":
        """The call or the group that gives the result."""
        return self

    @abstractmethod
    def _plan(
        self, planner: Planner, hops: list[Hop], within: list[Flow], ends: str | None = None
    ) -> Layout:
        """Add this work to a plan. `ends` is the id of a chain whose last part it is."""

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

    @abstractmethod
    def _decode(self, result: Raw) -> R_co:
        """Rebuild a result. Raises InvalidArgument if it no longer fits the annotations."""

    def _check_follower(self, follower: "OpenCall[Any]") -> None:
        """Refuse a task that is known to be unable to take the result."""

    async def _send_for(
        self, caller: Caller, id: str, on_sent: Callable[[], Awaitable[None]]
    ) -> Raw | None:
        """Send this for a durable job's `run`, or return its result if that takes no task.

        Safe to repeat: every id follows from `id`, and workers drop the second copies.
        `on_sent` is to store that the broker has it all, so that it need not be repeated.
        """
        if any(self._transactions()):
            raise InvalidArgument(
                f"the work of the step {caller.step!r} cannot have a transaction, "
                "since the job would wait for ever if that were rolled back"
            )
        if (client := self._client) is None or self._constant() is not None:
            return self._constant()
        parent = running_job.get()
        caller = callers.nested(caller, parent._message) if parent else caller
        is_hidden = parent is not None and parent._is_hidden
        planner = Planner(client, outline.seed_of(id), caller, is_hidden, id)
        layout = self._plan(planner, [Report()], [Flow(id)])
        if ahead := planner.behind.get(id):  # which keeps its place while it is suspended
            raise stuck_behind(ahead, f"the step {caller.step!r}")
        await sending.send_work(client, planner.finish(layout, self._least_wait()), id, on_sent)
        return None

    async def _resume(self, id: str) -> None:
        """Go on from the failure of what `_send_for` has sent. Raises NotResumable."""
        assert self._client is not None
        await resuming.resume_run(self._client, id)


class Call(Work[R_co]):
    """A task with its arguments, from `task.call(...)`. The arguments are checked and copied."""

    __slots__ = ("_arguments", "_options", "_task")

    _hop: type[Step] = Start

    def __init__(self, ref: TaskRef, arguments: Arguments, options: CheckedOptions) -> None:
        self._task = ref
        self._arguments = arguments
        self._options = options

    def options(self, **options: Unpack[CallOptions]) -> "Call[R_co]":
        """Return the same call with these options added."""
        return Call(self._task, self._arguments, self._options.merged(options))

    @overload
    def on_error(self, call: "Call[object]", /) -> "Chain[R_co]": ...
    @overload
    def on_error(
        self, task: Follower[steps.StepFailure, P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> "Chain[R_co]": ...
    def on_error(self, task: object, /, *args: object, **kwargs: object) -> "Chain[R_co]":
        """If this fails for good, run a call, or a task with a `StepFailure` as first argument."""
        return self._as_chain()._handled_by(task, args, kwargs)

    async def enqueue(self) -> Job[R_co]:
        """Start a job, and return once the broker has it. Raises EnqueueFailed otherwise."""
        draft = self._draft(message.new_id())
        await self._task.client.send_one(draft, self._options.transaction)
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

    def _plan(
        self, planner: Planner, hops: list[Hop], within: list[Flow], ends: str | None = None
    ) -> Layout:
        number = None if ends else planner.numbering.next_number
        draft = self._draft(ends or planner.new_id())
        step = planner.step(self._hop, draft, self._options.countdown, within)
        if not (hops or ends):
            planner.count_in(draft.message)
        return Layout(
            [[step, *hops]],
            lambda: self._job(draft, planner.queues.get(ends or "", ())),
            planner.numbering.shape_of(draft, self._options.countdown, number),
        )

    def _decode(self, result: Raw) -> R_co:
        codec = self._task.find_codec(self._task.name)
        value: R_co = (codec.decode_result if codec else read_plain)(result)
        return value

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
        queue, priority = ref.client.router.route(
            ref.name, options.queue or ref.queue, options.priority
        )
        if (ignore := ref.ignore_result) is None:
            ignore = ref.client.settings.task_ignore_result
        envelope = Message(
            v=message.VERSION,
            id=id,
            task=ref.name,
            args=self._arguments.args,
            kwargs=self._arguments.kwargs,
            sent=time.time(),
            tracked=not ignore,
            priority=priority,
            hidden=ref.hide_arguments,
            by_name=ref.limited is None,
        )
        if parent := running_job.get():
            envelope.root, envelope.parent = parent.root_id, parent.id
            envelope.depth = parent._message.depth + 1
        draft = Draft(envelope, lanes.lane(queue, ref.track, priority))
        if options is not NO_OPTIONS or ref.limited:
            self._apply_options(draft)
        return draft

    def _apply_options(self, draft: Draft) -> None:
        ref, options, envelope = self._task, self._options, draft.message
        if options.unique:
            ref.client.require_store(f"{ref.name}: unique")
            envelope.unique = names.digest(ref.name, options.unique)
            envelope.unique_for = options.unique_for or 0
        elif options.unique_for:
            raise InvalidArgument(
                f"{ref.name}: unique_for needs a key. Give the option 'unique' too"
            )
        if options.id:
            envelope.id, envelope.token = options.id, message.new_id()
        if options.unique or (options.id and ref.client.settings.store):
            # The record of a job is what keeps its id or its key taken.
            envelope.tracked, envelope.queue = True, draft.lane.queue
        now, expires = cast(float, envelope.sent), options.expires
        draft.delay = max(0, options.eta.timestamp() - now) if options.eta else options.delay
        if draft.delay:
            envelope.eta = now + draft.delay
        if isinstance(expires, datetime):
            envelope.expires = expires.timestamp()
        elif expires is not None:
            envelope.expires = now + expires
        envelope.stamps, envelope.limit_key = options.stamps, options.limit_key
        if ref.limited or options.key_option:
            envelope.keys = self._keys()

    def _keys(self) -> Keys | None:
        ref, option = self._task, self._options.key_option
        if ref.batched:
            raise InvalidArgument(
                f"{ref.name} runs in batches, which gather calls whatever their keys. "
                f"So its calls cannot have the option {option!r}"
            )
        if self._options.limit_key is not None and ref.limited is False:
            raise InvalidArgument(f"{ref.name} has no Limit, so limit_key would mean nothing")
        if option == "limit_key" and ref.limited is None and ref.client.settings.store is None:
            return None  # a sender by name needs no store for this, since a worker puts it there
        ref.client.require_store(f"{ref.name}: {'a Limit' if ref.limited else option}")
        return self._options.keys


class OpenCall(Call[R_co]):
    """A call that lacks its first argument, which a workflow fills in."""

    __slots__ = ()

    _hop = Step

    def given(self, first: Raw) -> Call[R_co]:
        arguments = Arguments(steps.prepend(first, self._arguments.args), self._arguments.kwargs)
        return Call(self._task, arguments, self._options)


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


def read_follower(
    method: str, task: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> Work[Any]:
    """Read the arguments of `then` or `on_error`."""
    if isinstance(task, Work):
        if args or kwargs:
            raise InvalidArgument(
                f"{method}() takes no further arguments after {task}, which is ready to run. "
                f"Put them in task.call(...), or write .{method}(task, other_argument)"
            )
        return task
    if not hasattr(task, "_following"):
        raise InvalidArgument(
            f"give the task itself, as in .{method}(task, other_argument), "
            f"or a call such as task.call(...), not {type(task).__name__}"
        )
    call: Call[Any] = task._following(args, kwargs)
    return OpenCall(call._task, call._arguments, call._options)
