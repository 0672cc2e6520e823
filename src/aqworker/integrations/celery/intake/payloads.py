"""The inside of a Celery message, in either version of its protocol."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec
from celery.app.task import Context

from aqworker.integrations.celery import typed_values
from aqworker.integrations.celery.intake.envelopes import Envelope, Unreadable

_JSON = "application/json"
_NEVER_READ = {
    "application/x-python-serialize": "it is pickled, and aqworker unpickles nothing",
    "application/data": "it is signed or raw, and aqworker does not check signatures",
}
_METHODS = {name for name, member in vars(Context).items() if callable(member) or name[0] == "_"}
_LEFT_OUT = frozenset({"args", "kwargs", "argsrepr", "kwargsrepr", *_METHODS})
"""Arguments may be secret, and a header would take the place of a method of the same name."""

_Signature = dict[str, Any]


class _Canvas(msgspec.Struct):
    """What is to follow a task."""

    callbacks: list[_Signature] | None = None
    errbacks: list[_Signature] | None = None
    chain: list[_Signature] | None = None
    chord: _Signature | None = None


class _Request(_Canvas):
    """What is used in answering a task's sender, and in sending what follows."""

    root_id: str | None = None
    parent_id: str | None = None
    group: str | None = None
    group_index: int | None = None
    reply_to: str | None = None
    correlation_id: str | None = None
    shadow: str | None = None
    ignore_result: bool | int | None = None
    headers: dict[str, Any] | None = None
    stamps: dict[str, Any] | None = None
    stamped_headers: list[str] | None = None


class Payload(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]
    fields: dict[str, Any]
    """What the body adds to the request."""


def request_in(envelope: Envelope, redelivered: bool) -> dict[str, Any]:
    """Return the fields of Celery's `self.request` that can be known without reading the body."""
    properties, route = envelope.properties, envelope.properties.get("delivery_info")
    route = route if isinstance(route, dict) else {}
    request = _kept(envelope.headers or {})
    request.setdefault("id", properties.get("correlation_id"))
    return request | {
        "reply_to": properties.get("reply_to"),
        "correlation_id": properties.get("correlation_id"),
        "delivery_info": {
            "exchange": route.get("exchange"),
            "routing_key": route.get("routing_key"),
            "priority": properties.get("priority"),
            "redelivered": redelivered or bool(route.get("redelivered")),
        },
    }


def read(envelope: Envelope, accepted: Collection[str], max_size: int) -> Payload:
    """`accepted` is the app's `accept_content`, which can only narrow what is read."""
    if (kind := envelope.content_type) != _JSON:
        why = _NEVER_READ.get(kind or "", f"its content type is {kind!r:.60}")
        raise Unreadable(f"{why}. Send it with the serializer 'json'")
    if _JSON not in accepted and "json" not in accepted:
        raise Unreadable("it is JSON, which the Celery app's accept_content does not allow")
    content = envelope.content(max_size)
    try:
        body = json.loads(content, object_hook=typed_values.read_object)
    except RecursionError:
        raise Unreadable("its body is nested too deeply") from None
    except Exception as error:  # of any kind, from the decoder of a typed value
        raise Unreadable(f"its body is malformed: {_safely(error)}") from None
    try:
        return _version_1(body) if isinstance(body, dict) else _version_2(body)
    except ValueError as error:
        raise Unreadable(f"its body is not that of a Celery task: {error}") from None


def check(request: dict[str, Any]) -> None:
    try:
        msgspec.convert(request, _Request)
    except ValueError as error:
        raise Unreadable(f"it is not a Celery task: {error}") from None


def _version_2(body: object) -> Payload:
    shape = tuple[list[Any] | None, dict[str, Any] | None, _Canvas | None]
    args, kwargs, canvas = msgspec.convert(body, shape)
    return Payload(args or [], kwargs or {}, msgspec.structs.asdict(canvas or _Canvas()))


def _version_1(body: dict[str, Any]) -> Payload:
    args, kwargs, canvas = _version_2([body.get("args"), body.get("kwargs"), body])
    group = {"group": body["taskset"]} if body.get("taskset") else {}
    return Payload(args, kwargs, _kept(body) | canvas | group)


def _kept(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _LEFT_OUT}


def _safely(error: Exception) -> str:
    """A decoder's own error may quote the value."""
    is_safe = isinstance(error, json.JSONDecodeError | typed_values.UnknownType)
    return str(error) if is_safe else f"reading a value raised {type(error).__name__}"
