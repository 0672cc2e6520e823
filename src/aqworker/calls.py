"""A call that is ready to be enqueued, and the options that go with it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack

from aqworker import message, names, units
from aqworker.brokers.base import Lane
from aqworker.client import Client
from aqworker.client.producer import Draft
from aqworker.codec import Arguments
from aqworker.errors import InvalidArgument, read
from aqworker.jobs import FindCodec, Job
from aqworker.message import Message, Stamp

R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")


class CallOptions(TypedDict, total=False):
    """The keywords of `options()`."""

    countdown: units.Duration | None
    """Wait this long before running."""
    eta: datetime | None
    """Run at this time, or at once if it has passed. It must have a time zone."""
    expires: units.Duration | datetime | None
    """Do not start after this time, or this long after the enqueue."""
    queue: str | None
    """Use this queue instead of the task's own."""
    id: str | None
    """Give the job this id. An id can be used again once its job has ended."""
    stamps: Mapping[str, Stamp | Sequence[Stamp]] | None
    """Labels that travel with the job."""


def _moment(value: object) -> datetime:
    if not isinstance(value, datetime):
        raise ValueError(f"must be a datetime, not {type(value).__name__}")
    if value.utcoffset() is None:
        raise ValueError("has no time zone. Give it one, as in datetime.now(UTC)")
    return value


def _expiry(value: object) -> datetime | float:
    return _moment(value) if isinstance(value, datetime) else units.seconds(value)


def _stamp(value: object) -> Stamp:
    if isinstance(value, str):
        return value.encode().decode()
    if isinstance(value, int | float) and type(value) in (int, float, bool) and abs(value) < 2**63:
        return value
    raise ValueError(f"can hold only text, numbers, booleans and lists of them, not {value!r:.80}")


def _stamps(value: object) -> dict[str, Stamp | list[Stamp]]:
    if not isinstance(value, Mapping):
        raise ValueError(f"must be a dict, not {type(value).__name__}")
    return {
        names.name(key): list(map(_stamp, item)) if isinstance(item, list | tuple) else _stamp(item)
        for key, item in value.items()
    }


_READERS: dict[str, Callable[[object], object]] = {
    "countdown": units.seconds,
    "eta": _moment,
    "expires": _expiry,
    "queue": names.name,
    "id": names.name,
    "stamps": _stamps,
}


@dataclass(frozen=True, slots=True)
class Options:
    """Checked options."""

    countdown: float | None = None
    eta: datetime | None = None
    expires: datetime | float | None = None
    queue: str | None = None
    id: str | None = None
    stamps: dict[str, Stamp | list[Stamp]] | None = None

    def merged(self, given: Mapping[str, object]) -> Self:
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if name not in _READERS:
                raise InvalidArgument(
                    f"{name!r} is not an option.{names.suggestion(name, _READERS)}"
                )
            label = f"the option {name!r}"
            changes[name] = None if value is None else read(label, _READERS[name], value)
        merged = replace(self, **changes)
        if merged.countdown is not None and merged.eta is not None:
            raise InvalidArgument("give either the option 'countdown' or 'eta', not both")
        return merged


NO_OPTIONS = Options()


@dataclass(frozen=True, slots=True)
class Target:
    """What a sender knows about a task. Where something is None, the app's setting applies."""

    client: Client
    find_codec: FindCodec
    name: str
    track: str
    queue: str | None = None
    ignore_result: bool | None = None


class Call(Generic[R_co]):
    """A task with its arguments, from `task.call(...)`. The arguments are checked and copied."""

    __slots__ = ("_arguments", "_options", "_target")

    def __init__(self, target: Target, arguments: Arguments, options: Options) -> None:
        self._target = target
        self._arguments = arguments
        self._options = options

    def options(self, **options: Unpack[CallOptions]) -> "Call[R_co]":
        """Return the same call with these options added."""
        return Call(self._target, self._arguments, self._options.merged(options))

    async def enqueue(self) -> Job[R_co]:
        """Start a job, and return once the broker has it. Raises EnqueueFailed otherwise."""
        draft = self._draft()
        await self._target.client.session().producer.send([draft])
        return self._job(draft)

    def enqueue_sync(self) -> Job[R_co]:
        """Like `enqueue`, for code that cannot await. It blocks the calling thread."""
        return self._target.client.run_sync(self.enqueue)

    def __repr__(self) -> str:
        return f"<Call of {self._target.name}>"

    def _job(self, sent: Draft) -> Job[R_co]:
        return Job(sent.message.id, self._target.client, self._target.find_codec, sent)

    def _draft(self) -> Draft:
        target, options = self._target, self._options
        settings = target.client.settings
        ignore = (
            settings.task_ignore_result if target.ignore_result is None else target.ignore_result
        )
        now = time.time()
        delay = max(0, options.eta.timestamp() - now) if options.eta else options.countdown or 0
        expires = options.expires
        if expires is not None:
            expires = expires.timestamp() if isinstance(expires, datetime) else now + expires
        envelope = Message(
            v=message.VERSION,
            id=options.id or message.new_id(),
            token=message.new_id() if options.id else "",
            task=target.name,
            args=self._arguments.args,
            kwargs=self._arguments.kwargs,
            sent=now,
            eta=now + delay if delay else None,
            expires=expires,
            stamps=options.stamps,
            tracked=not ignore,
        )
        queue = options.queue or target.queue or settings.task_default_queue
        target.client.check_queue(queue)
        return Draft(envelope, Lane(queue, target.track), delay)


async def enqueue_all(client: Client, calls: Sequence[Call[R]]) -> list[Job[R]]:
    for call in calls:
        if not isinstance(call, Call):
            raise InvalidArgument(
                f"enqueue_many takes calls such as task.call(...), not {type(call).__name__}"
            )
        if call._target.client is not client:
            raise InvalidArgument(f"the task {call._target.name} belongs to another app")
    drafts = [call._draft() for call in calls]
    await client.session().producer.send(drafts)
    return [call._job(draft) for call, draft in zip(calls, drafts, strict=True)]
