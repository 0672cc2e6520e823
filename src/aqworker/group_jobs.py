"""The handle by which a sender follows the members of a group."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeAlias, TypeVar, cast

from aqworker.client import Client
from aqworker.client.portal import refuse_on_loop
from aqworker.client.tracking import require_success
from aqworker.config import units
from aqworker.control import revoking
from aqworker.errors import NotResumable, read
from aqworker.formats.records import REVOKED, JobState, Progress, Record, task_failed
from aqworker.jobs import Job, JobStatus, forget_all
from aqworker.runtime.timing import stop
from aqworker.workflows import resuming

R_co = TypeVar("R_co", covariant=True)

_End: TypeAlias = "Record | list[_End]"
"""A job's final record. For a group, its members' ends, or the record of the one that failed it."""


class GroupJob(Generic[R_co]):
    """The members of a group that has been enqueued."""

    def __init__(
        self,
        members: Sequence["Job[R_co] | GroupJob[Any]"],
        client: Client | None,
        return_exceptions: bool = False,
    ) -> None:
        self.members = members
        """A handle for each member, in order."""
        self._client = client
        self._return_exceptions = return_exceptions

    async def result(self, timeout: units.Duration | None = None) -> list[R_co]:
        """Return the members' results in order.

        The first failure is raised as soon as it comes. With `return_exceptions`, a TaskFailed
        takes the place of each member that has failed or was revoked.
        """
        seconds = None if timeout is None else read("timeout", units.seconds, timeout)
        if isinstance(ends := await self._ends(seconds), Record):
            require_success(ends)
        values: list[R_co] = await _value_of(self, ends, seconds)
        return values

    async def status(self) -> list[JobStatus]:
        """Return where each member stands now, in order. A nested group counts as its members.

        Arguments over 1 KiB are abridged. A member's own `status` has them whole.
        """
        jobs = list(self._jobs())
        records = await asyncio.gather(*(job._poll() for job in jobs))
        return [job._status(record) for job, record in zip(jobs, records, strict=True)]

    async def progress(self) -> Progress:
        """Count the members that have ended, in any way. A nested group counts as its members."""
        ended = await asyncio.gather(*(job._has_ended() for job in self._jobs()))
        return Progress(sum(ended), len(ended))

    async def revoke(self, *, terminate: bool = False, signal: str | int = "SIGTERM") -> None:
        """Revoke every member, with one broadcast."""
        if self._client is not None:
            await revoking.revoke_known(
                self._client, [job._known() for job in self._jobs()], terminate, signal
            )

    async def resume(self) -> "GroupJob[R_co]":
        """Resume every member that has failed, and return the group with their new jobs.

        Raises NotResumable if no member has failed, or if one was revoked or cannot be resumed.
        """
        if self._client is None:
            raise NotResumable("the group has no members")
        ids = await resuming.resume_members(self._client, [job._known() for job in self._jobs()])
        return self._with_successors(iter(ids))

    async def forget(self) -> None:
        """Delete every member's stored result or failure now.

        Raises InvalidArgument, and deletes nothing, if a member has not ended.
        """
        if self._client is not None:
            await forget_all(self._client, list(self._jobs()))

    def result_sync(self, timeout: units.Duration | None = None) -> list[R_co]:
        """Like `result`, for code that cannot await. It blocks the calling thread.

        Raises WouldDeadlock on a thread that is running an event loop.
        """
        refuse_on_loop("result_sync", "await job.result()")
        if self._client is None:  # it has no members, except for other empty groups
            return [cast(R_co, member.result_sync(timeout)) for member in self.members]
        return self._client.run_sync(lambda: self.result(timeout))

    def status_sync(self) -> list[JobStatus]:
        """Like `status`, for code that cannot await. It blocks the calling thread."""
        return self._client.run_sync(self.status) if self._client else []

    def progress_sync(self) -> Progress:
        """Like `progress`, for code that cannot await. It blocks the calling thread."""
        return self._client.run_sync(self.progress) if self._client else Progress(0, 0)

    def revoke_sync(self, *, terminate: bool = False, signal: str | int = "SIGTERM") -> None:
        """Like `revoke`, for code that cannot await. It blocks the calling thread."""
        if self._client is not None:
            self._client.run_sync(lambda: self.revoke(terminate=terminate, signal=signal))

    def resume_sync(self) -> "GroupJob[R_co]":
        """Like `resume`, for code that cannot await. It blocks the calling thread."""
        if self._client is None:
            raise NotResumable("the group has no members")
        return self._client.run_sync(self.resume)

    def forget_sync(self) -> None:
        """Like `forget`, for code that cannot await. It blocks the calling thread."""
        if self._client is not None:
            self._client.run_sync(self.forget)

    def __repr__(self) -> str:
        return f"<GroupJob of {len(self.members)}>"

    async def _ends(self, seconds: float | None) -> _End:
        waits = [
            asyncio.ensure_future(
                each._ends(seconds) if isinstance(each, GroupJob) else each._end(seconds)
            )
            for each in self.members
        ]
        try:
            for wait in asyncio.as_completed(waits):
                if _is_failure(end := await wait) and not self._return_exceptions:
                    return end
        finally:
            await stop(*waits)
        return [wait.result() for wait in waits]

    def _with_successors(self, ids: Iterator[str | None]) -> "GroupJob[R_co]":
        def renewed(member: "Job[R_co] | GroupJob[Any]") -> "Job[R_co] | GroupJob[Any]":
            if isinstance(member, GroupJob):
                return member._with_successors(ids)
            return member._successor(new) if (new := next(ids)) else member

        members = [renewed(member) for member in self.members]
        return GroupJob(members, self._client, self._return_exceptions)

    def _jobs(self) -> Iterator[Job[Any]]:
        for member in self.members:
            yield from member._jobs() if isinstance(member, GroupJob) else [member]


def _is_failure(end: _End) -> bool:
    return isinstance(end, Record) and end.state is not JobState.SUCCESS


async def _value_of(handle: Any, end: _End, seconds: float | None) -> Any:
    if isinstance(end, list):
        pairs = zip(handle.members, end, strict=True)
        return [await _value_of(member, each, seconds) for member, each in pairs]
    if _is_failure(end):
        return task_failed(end.id, end.failure or REVOKED)
    return await handle._value(end, seconds)
