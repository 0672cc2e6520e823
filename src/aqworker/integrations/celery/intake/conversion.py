"""Turning a Celery message into a job, or into the reason why it cannot be one. No I/O."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

import kombu
import msgspec
from celery import Celery
from celery.app.task import Context
from celery.utils.time import maybe_make_aware
from msgspec import Meta

from aqworker.client import lanes
from aqworker.config import names
from aqworker.drivers.broker import Lane
from aqworker.errors import AqworkerError
from aqworker.formats.codec import encode_untyped, too_large
from aqworker.formats.message import VERSION, Message, Stamp, encode
from aqworker.integrations.celery import jobs
from aqworker.integrations.celery.intake import envelopes, payloads
from aqworker.integrations.celery.intake.envelopes import Unreadable
from aqworker.integrations.celery.intake.sources import TakenMessage
from aqworker.integrations.celery.intake.time_limits import TimeLimits
from aqworker.worker.run.loaded_tasks import LoadedTask, LoadedTasks

_Limit = Annotated[float, Meta(ge=0, le=2**32)] | None
_REPLY_FIELDS = ("id", "task", "group", "reply_to", "correlation_id")
_LONGEST_LABEL = 1000
_PROTOCOL_HEADERS = frozenset({*vars(Context), "lang", "task", "compression"})


class _Options(msgspec.Struct):
    """The fields of a request that decide how its job runs."""

    id: str
    task: str
    retries: Annotated[int, Meta(ge=0, le=2**32)] | None = None
    eta: str | None = None
    expires: str | None = None
    timelimit: tuple[_Limit, _Limit] | None = None


@dataclass(slots=True)
class NewJob:
    taken: TakenMessage
    request: Context
    message: Message
    lane: Lane
    track: str
    task: LoadedTask | None


@dataclass(slots=True)
class RefusedMessage:
    taken: TakenMessage
    queue: str
    """Where its dead letter goes."""
    error: AqworkerError
    request: Context | None = None
    """None if the message has no id, in which case no sender can be waiting for it."""
    message: Message | None = None
    """The job without its arguments. None if the id or the task's name is not valid."""


@dataclass
class Converter:
    celery_app: Celery
    tasks: LoadedTasks
    max_delay: float
    urgency: Callable[[int, kombu.Queue], float]

    def __post_init__(self) -> None:
        self._time_limits = TimeLimits(self.celery_app)

    def convert(
        self, taken: TakenMessage, source: kombu.Queue, queue: str
    ) -> NewJob | RefusedMessage:
        """`queue` is where the jobs from `source` wait."""
        request: dict[str, Any] = {}
        try:
            envelope = envelopes.read(taken.envelope)
            request = payloads.request_in(envelope, taken.redelivered)
            accepted, max_size = self.celery_app.conf.accept_content, self._max_size
            payload = payloads.read(envelope, accepted, max_size)
            request |= payload.fields
            return self._job(taken, request, payload, source, queue)
        except AqworkerError as error:
            cause = error.with_traceback(None)
        except Exception as error:  # or this one message would stop every worker that takes it
            cause = Unreadable(f"reading it raised {type(error).__name__}")
        return self._refusal(taken, request, queue, cause)

    @property
    def _max_size(self) -> int:
        return self.tasks.settings.max_message_size

    def _job(
        self,
        taken: TakenMessage,
        request: dict[str, Any],
        payload: payloads.Payload,
        source: kombu.Queue,
        queue: str,
    ) -> NewJob:
        options = _options(request)
        message, task = self._message(options), self._task(options.task)
        context = _attach(request, message)
        arguments = encode_untyped(message.task, payload.args, payload.kwargs, self._max_size)
        message.args, message.kwargs = arguments.args, arguments.kwargs
        message.root, message.parent = _name(context.root_id), _name(context.parent_id)
        message.stamps, message.headers = _stamps(request), _headers(request)
        self._set_times(message, options)
        if task is not None and options.timelimit is not None:
            self._time_limits.apply(message, task, *options.timelimit)
        message.priority = self._priority(request["delivery_info"]["priority"], source, queue)
        if (size := _size(message)) > self._max_size:
            raise too_large(f"{message.task}: the message", size, self._max_size)
        track = task.spec.track if task else lanes.INLINE
        return NewJob(
            taken, context, message, lanes.lane(queue, track, message.priority), track, task
        )

    def _refusal(
        self, taken: TakenMessage, request: dict[str, Any], queue: str, error: AqworkerError
    ) -> RefusedMessage:
        refusal = RefusedMessage(taken, queue, error)
        minimal = {"task": ""} | {k: request[k] for k in _REPLY_FIELDS if _is_label(request.get(k))}
        if "id" not in minimal:
            return refusal
        message = self._message(_Options(minimal["id"], minimal["task"]))
        try:
            refusal.request = _attach(request | minimal, message)
        except Unreadable:
            refusal.request = _attach(minimal, message)
        if _name(message.id) and _name(message.task):
            refusal.message = message
        return refusal

    def _message(self, options: _Options) -> Message:
        return Message(
            v=VERSION,
            id=options.id,
            task=options.task,
            sent=time.time(),
            attempt=(options.retries or 0) + 1,
            hidden=options.task in self.tasks.hidden,
            by_name=self._task(options.task) is None,
            # Celery does not wait for a worker that knows the task, and nor do its senders.
            deferred=self.tasks.settings.task_unknown_grace,
        )

    def _task(self, name: str) -> LoadedTask | None:
        return self.tasks.get(self.tasks.aliases.get(name, name))

    def _set_times(self, message: Message, options: _Options) -> None:
        eta, now = _moment("eta", options.eta), time.time()
        message.eta = eta if eta and eta > now else None
        message.expires = _moment("expires", options.expires)
        if eta and eta - now > self.max_delay:
            days = self.max_delay // 86_400
            raise Unreadable(f"its eta is too far off: a task can be delayed by {days:.0f} days")

    def _priority(self, given: object, source: kombu.Queue, queue: str) -> int:
        """Celery's broker gives out the most urgent first, so a job seldom needs a priority."""
        if (levels := self.tasks.settings.priorities(queue)) == 1:
            return 0
        priority = max(0, min(given, 255)) if isinstance(given, int) else 0
        return round(self.urgency(priority, source) * (levels - 1))


def _options(request: dict[str, Any]) -> _Options:
    try:
        given = {name: request[name] for name in _Options.__struct_fields__ if name in request}
        options = msgspec.convert(given, _Options, strict=False)
    except ValueError as error:
        raise Unreadable(f"it is not a Celery task: {error}") from None
    for what, value in ("id", options.id), ("task's name", options.task):
        if _name(value) is None:
            raise Unreadable(f"its {what} is not text of 1 to {names.MAX_NAME_BYTES} bytes")
    return options


def _attach(request: dict[str, Any], message: Message) -> Context:
    """Keep the request in the message, and make sure that it can be read back and answered."""
    payloads.check(request)
    try:
        message.foreign = jobs.as_foreign(request)
        context = jobs.request_of(message)
    except Exception as error:  # of any kind, from the decoder of a typed value
        raise Unreadable(f"reading its headers raised {type(error).__name__}") from None
    assert context is not None
    return context


def _size(message: Message) -> int:
    try:
        return len(encode(message))
    except (ValueError, OverflowError) as error:
        raise Unreadable(f"its headers cannot be kept: {error}") from None


def _name(value: object) -> str | None:
    """The store keeps its own entries under ids that begin with a zero byte."""
    return value if jobs.is_name(value) and "\0" not in value else None


def _is_label(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _LONGEST_LABEL and value.isprintable()


def _moment(what: str, text: str | None) -> float | None:
    """Celery's workers read a naive time as UTC, whatever the app's timezone."""
    if text is None:
        return None
    try:
        return maybe_make_aware(datetime.fromisoformat(text)).timestamp()
    except (ValueError, OverflowError):
        raise Unreadable(f"its {what} is not a time in ISO 8601: {text!r:.60}") from None


def _stamps(request: dict[str, Any]) -> dict[str, Stamp | list[Stamp]] | None:
    """Return the stamps that a job can hold. The others are kept only in its request."""
    stamps = {}
    for key, value in given.items() if isinstance(given := request.get("stamps"), dict) else ():
        values = value if isinstance(value, list) else [value]
        if all(isinstance(each, str) or _is_plain_number(each) for each in values):
            stamps[key] = value
    return stamps or None


def _is_plain_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**63


def _headers(request: dict[str, Any]) -> dict[str, str] | None:
    """The sender's own headers, such as a trace's context, are there for middleware."""
    own = request.keys() - _PROTOCOL_HEADERS
    return {key: request[key] for key in own if isinstance(request[key], str)} or None
