"""What Celery's producers, tools and result backends have written."""

import base64
import json
import zlib
from contextlib import suppress

import kombu
from celery import Celery

from aqworker import App
from aqworker.formats import message
from aqworker.formats.message import Undecodable
from aqworker.integrations.celery import jobs
from aqworker.integrations.celery.calling.task_meta import TaskMeta, WatchedTask
from aqworker.integrations.celery.control import requests
from aqworker.integrations.celery.intake.conversion import Converter, RefusedMessage
from aqworker.integrations.celery.intake.sources import TakenMessage
from aqworker.worker.run.loaded_tasks import LoadedTasks

_APP = App("fuzz", broker="sqlite:///never-opened.db")
_CONVERTER = Converter(
    Celery(set_as_current=False), LoadedTasks(_APP, _APP.conf, True), 1e9, lambda *_: 0
)
_NEXT = {"task": "b", "args": [], "kwargs": {}, "options": {"task_id": "2"}}
_HEADERS = {
    "id": "1",
    "task": "a",
    "lang": "py",
    "retries": 1,
    "timelimit": [2, 1],
    "group": "g",
    "eta": "2030-01-01T00:00:00+00:00",
    "expires": "2031-01-01T00:00:00",
    "root_id": "0",
    "stamps": {"a": [1, "b"]},
    "stamped_headers": ["a"],
    "traceparent": "00",
}
_ARGS = [1, {"__type__": "datetime", "__value__": "2030-01-01T00:00:00"}]
_BODIES = [
    [_ARGS, {"a": {"__type__": "decimal", "__value__": "1"}}, {"chain": [_NEXT], "chord": _NEXT}],
    {"args": _ARGS, "kwargs": {}, "callbacks": [_NEXT], "taskset": "g", **_HEADERS},
]


def _envelope(body, **headers):
    route = {"exchange": "", "routing_key": "celery"}
    properties = {"body_encoding": "base64", "delivery_info": route, "priority": 0, "reply_to": "r"}
    fields = {"body": base64.b64encode(body).decode(), "content-type": "application/json"}
    return json.dumps(fields | {"headers": _HEADERS | headers, "properties": properties}).encode()


def celery_message(data):
    made = _CONVERTER.convert(
        TakenMessage("celery", data, None), kombu.Queue("celery"), "celery.celery"
    )
    if isinstance(made, RefusedMessage):
        assert "reading it raised" not in str(made.error), "only the last resort has caught it"
        str(made.error).encode()
    if made.message is not None:
        assert jobs.request_of(message.decode(message.encode(made.message))).id == made.message.id


def celery_body(data):
    celery_message(_envelope(data))


def celery_control(data):
    heard = kombu.Message(data, content_type="application/json", content_encoding="utf-8")
    with suppress(Undecodable):
        requests.read_request(heard).addresses({"w1@host"})
    with suppress(Undecodable):
        requests.read_greetings(heard)


def celery_result(data):
    try:
        stored = json.loads(data)
    except (ValueError, RecursionError):
        return
    str(WatchedTask("1", TaskMeta.of(stored)).error())


def seeds():
    def encoded(*values):
        return [json.dumps(each).encode() for each in values]

    bodies, reply_to = encoded(*_BODIES), {"exchange": "e", "routing_key": "k"}
    error = {"exc_type": "KeyError", "exc_message": ["a", 1], "exc_module": "builtins"}
    return {
        celery_message: [
            *map(_envelope, bodies),
            _envelope(zlib.compress(bodies[0]), compression="application/x-gzip"),
        ],
        celery_body: bodies,
        celery_control: encoded(
            {"method": "revoke", "arguments": {"task_id": "1"}, "destination": ["w1@host"]},
            {"method": "ping", "pattern": "w[0-9]{1}.*", "matcher": "pcre", "reply_to": reply_to},
            {"method": "ping", "pattern": "w*", "matcher": "glob", "ticket": "t"},
            {"w1@host": {"revoked": ["1"], "clock": 1}},
        ),
        celery_result: encoded(
            *(
                {"status": each, "result": error, "traceback": "t"}
                for each in ("FAILURE", "REVOKED")
            )
        ),
    }
