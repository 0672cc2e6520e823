"""The handles of chains that end in a group. Such a job has no task of its own."""

import functools
from collections.abc import Callable
from typing import Any

from msgspec import Raw

from aqworker.client import Client
from aqworker.client.plans import Draft
from aqworker.client.result_channel import Mailbox
from aqworker.config.settings import Settings
from aqworker.drivers.broker import Lane
from aqworker.formats import message
from aqworker.formats.codec import TaskCodec
from aqworker.formats.records import GROUP, JobState, record_of
from aqworker.jobs import Job
from aqworker.middleware import Stack
from aqworker.workflows.planner import Planner


class _ListCodec(TaskCodec):
    """Reads each member's result with the codec of that member's task."""

    def __init__(self, decode: Callable[[Raw], object]) -> None:
        super().__init__(GROUP, lambda: None)
        self._decode_list = decode

    def decode_result(self, result: Raw) -> Any:
        return self._decode_list(result)


def list_job(sent: Draft, planner: Planner, decode: Callable[[Raw], object]) -> Job[Any]:
    id = sent.message.id
    return Job(id, planner.client, lambda _: _ListCodec(decode), sent, planner.queues[id])


class EndedJob(Job[Any]):
    """The job of a chain that has only empty groups. Nothing is sent or stored for it."""

    __slots__ = ()

    def __init__(self, result: Raw, client: Client | None) -> None:
        job = message.Message(v=message.VERSION, id=message.new_id(), task=GROUP)
        mailbox = Mailbox(record_of(job, JobState.SUCCESS, result=result))
        sent = Draft(job, Lane("", ""), mailbox=mailbox)
        super().__init__(job.id, client or idle_client(), lambda _: None, sent)

    async def revoke(self, *, terminate: bool = False, signal: str | int = "SIGTERM") -> None:
        """Do nothing, as for any job that has ended."""

    async def forget(self) -> None:
        """Do nothing, since nothing is stored."""


@functools.cache
def idle_client() -> Client:
    """Return the client of work that has no call, and so no app. It connects to nothing."""
    return Client(Settings(), Stack(lambda _: None))
