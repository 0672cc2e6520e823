"""What surrounds each attempt, to give it what Django gives a request."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager

from aqworker.context import CurrentJob
from aqworker.integrations.django.connections.holders import ConnectionHolder
from aqworker.integrations.django.connections.threads import TaskThread
from aqworker.runtime import blocks


def scope_for(job: CurrentJob) -> AbstractContextManager[None]:
    return _in_this_thread(job) if asyncio._get_running_loop() is None else TaskThread(job)


@blocks.contextmanager
def _in_this_thread(job: CurrentJob) -> Iterator[None]:
    holder = ConnectionHolder.of_this_thread()
    # A plain function needs a task thread too, if it reaches the async ORM with `asyncio.run`.
    with TaskThread(job):
        with holder.in_use():
            holder.begin(job, runs_the_task=True)
        try:
            yield
        finally:
            with holder.in_use():
                holder.end()
