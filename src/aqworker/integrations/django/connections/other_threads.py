"""Connections that tasks open in threads that are not ours, as with `asyncio.to_thread`.

Nothing says when such a thread has finished with a task, so it keeps its connection. The most
that can be done is to replace that connection when the next job comes to it.
"""

import functools
from collections.abc import Callable

from aqworker.context import running_job
from aqworker.integrations.django.connections import holders, wrappers
from aqworker.integrations.django.connections.wrappers import Wrapper

_HOOK = "close_if_health_check_failed"
"""Django calls it before it makes a cursor or begins a transaction."""


def on_connection(connection: Wrapper, **_: object) -> None:
    if (attempt := _running_attempt()) is None or holders.has_holder():
        return
    check: Callable[[], None] = functools.partial(getattr(type(connection), _HOOK), connection)
    opened = connection.connection

    def close_if_inherited() -> None:
        is_inherited = connection.connection is opened and _running_attempt() not in (None, attempt)
        if is_inherited and not (connection.in_atomic_block or connection.allow_thread_sharing):
            wrappers.close(connection)
        check()

    setattr(connection, _HOOK, close_if_inherited)


def _running_attempt() -> tuple[str, int] | None:
    job = running_job.get()
    return (job.id, job.attempt) if job else None
