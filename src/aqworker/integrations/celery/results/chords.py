"""Joining a chord, whose members may end on Celery's workers or on ours. All of this blocks."""

import copy
import functools
import time
from collections.abc import Callable
from typing import Any

from celery import uuid
from celery.backends.redis import RedisBackend
from celery.exceptions import ChordError
from celery.result import result_from_tuple

from aqworker.errors import BrokerUnavailable
from aqworker.integrations.celery.outages import describe_error, raise_if_outage
from aqworker.integrations.celery.results import django_chords
from aqworker.integrations.celery.results.backends import CeleryBackend
from aqworker.integrations.celery.results.blocking_retry import BlockingRetry
from aqworker.integrations.celery.results.reports import TaskRequest

_BODY_SEND_TIME = 5
"""The seconds that a worker gets to send a chord's body, which is what Celery 5.7 allows."""


def count(
    backend: CeleryBackend, member: TaskRequest, state: str, result: object, retry: BlockingRetry
) -> None:
    """Count a member that has ended. Celery sends the body if it is the last."""
    member = copy.copy(member)
    member.chord = _with_retried_send(backend.app, copy.deepcopy(member.chord), retry)
    backend.on_chord_part_return(member, state, result)


def count_again(
    backend: RedisBackend, member: TaskRequest, state: str, result: object, retry: BlockingRetry
) -> None:
    """Like `count`, for a member that may have been counted, perhaps with another outcome.

    From 5.7 on, Celery keeps the set `.d` of the members that it has counted. Before, it counts
    distinct entries in a sorted set, or with `result_chord_ordered` off every entry in a list.
    `.c` is 5.7's claim on sending the body. `.l` is our lock while we check for a lost body.
    """
    redis: CeleryBackend = backend
    client, key = redis.client, functools.partial(redis.get_key_for_group, member.group)
    is_list = not redis._chord_zset
    index = "+inf" if member.group_index is None else member.group_index
    near = (
        client.lrange(key(".j"), 0, -1)
        if is_list
        else client.zrangebyscore(key(".j"), index, index)
    )
    first = next((each[2:] for each in map(redis.decode, near) if each[1] == member.id), None)
    if first is None:
        count(backend, member, state, result, retry)
    elif _awaits_body(redis, key) and (not is_list or client.exists(key(".d"))):
        if not client.set(key(".l"), 1, nx=True, ex=3 * _BODY_SEND_TIME):
            raise _claimed(member)
        try:
            if client.exists(key(".c")):
                raise _claimed(member)
            if _is_abandoned(redis, key):
                count(backend, member, first[0], first[1], retry)  # which sends the body
                if not client.exists(key(".d")):  # before 5.7, a chord that fails keeps its keys
                    client.delete(key(".s"))
        finally:
            client.delete(key(".l"))
    if client.exists(key(".c"), key(".s")) == 2:  # a dead worker's claim must lapse first
        raise _claimed(member)


def _claimed(member: TaskRequest) -> BrokerUnavailable:
    return BrokerUnavailable(f"another worker has claimed the body of the chord {member.group}")


def _awaits_body(redis: CeleryBackend, key: Callable[[str], bytes]) -> bool:
    """Whether every member is counted. The keys are deleted once the body is sent."""
    with redis.client.pipeline() as pipe:
        (pipe.zcard if redis._chord_zset else pipe.llen)(key(".j"))
        counted, size, added = pipe.get(key(".s")).get(key(".t")).execute()
    return size is not None and bool(counted == int(size) + int(added or 0))


def _is_abandoned(redis: CeleryBackend, key: Callable[[str], bytes]) -> bool:
    """Before 5.7, the worker that is sending a body holds no claim, so only time shows its death.

    To count a member meanwhile would send the body again, perhaps with no results at all.
    """
    deadline = time.monotonic() + _BODY_SEND_TIME
    while _awaits_body(redis, key):
        if time.monotonic() >= deadline:
            return True
        time.sleep(0.05)
    return False


def count_in_django(
    backend: CeleryBackend, member: TaskRequest, is_repeat: bool, retry: BlockingRetry
) -> None:
    """Like `count` and `count_again`, for `django-db`."""
    body = _with_retried_send(backend.app, copy.deepcopy(member.chord), retry)
    django_chords.count(backend, member.group, body, is_repeat)


def unlock(
    app: Any, request: TaskRequest, args: list[Any], kwargs: Any, retry: BlockingRetry
) -> None:
    """Do the work of `celery.chord_unlock`, which joins a chord if the backend cannot."""
    task, (group, body, *rest) = app.tasks[request.task], args
    try:
        members = [result_from_tuple(each, app) for each in kwargs["result"]]
        if all(member.ready() for member in members):
            task.run(group, _with_retried_send(app, body, retry), *rest, **kwargs)
        else:
            _retry_unlock(task, request, args, kwargs)
    except Exception as error:
        raise_if_outage(error)
        try:
            raise ChordError(f"Join error: {describe_error(error)}") from None
        except ChordError as failure:  # Celery takes the traceback from the stack
            app.backend.chord_error_from_stack(app.signature(body), failure)


def _retry_unlock(task: Any, request: TaskRequest, args: list[Any], kwargs: Any) -> None:
    """Celery's own retry would fail the chord in an outage of the broker."""
    most, interval = kwargs.get("max_retries"), kwargs.get("interval")
    if most is not None and request.retries >= most:
        raise task.MaxRetriesExceededError(f"its members have not ended after {most} retries")
    kind = kwargs.get("_chord_unlock_exchange_type")
    task.signature_from_request(
        request,
        args,
        kwargs,
        task_id=uuid(),  # nobody waits for it, and this job still has the old one
        countdown=task.default_retry_delay if interval is None else interval,
        retries=request.retries + 1,
        **({"exchange_type": kind} if kind else {}),
    ).apply_async()


def _with_retried_send(app: Any, body: dict[str, Any], retry: BlockingRetry) -> Any:
    """Return a chord's body. Celery fails the chord if sending it raises, even in an outage."""
    signature = app.signature(body)
    signature.delay = lambda *args: retry.until_available(lambda: signature.apply_async(args))
    return signature
