"""One look at the store, with its share of time and memory."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from aqworker.client import following, history
from aqworker.client.statuses import status_of
from aqworker.formats import lineage, previews, records
from aqworker.formats.masking import HIDDEN
from aqworker.formats.records import (
    FINAL_STATES,
    NO_RESULT,
    UNKNOWN_ARGS,
    JobState,
    Record,
    has_failed,
)
from aqworker.formats.redaction import redacted
from aqworker.history import Jobs
from aqworker.monitor.workflows.boxes import Box, BoxState, Window
from aqworker.runtime.timing import together
from aqworker.workflows import resuming

T = TypeVar("T")
R = TypeVar("R")

IsLost = Callable[[str, str | None, float | None], bool]
"""Given a started job's id, worker and start, says whether no worker holds the job now."""

_MAX_BOXES = 400
_FIRST_BATCH, _MAX_BATCH = 8, 250
_BATCH_BYTES = 4 * 2**20

_STATES = {
    JobState.PENDING: BoxState.QUEUED,
    JobState.STARTED: BoxState.RUNNING,
    JobState.RETRY: BoxState.RETRYING,
    JobState.WAITING: BoxState.WAITING,
    JobState.SUCCESS: BoxState.SUCCEEDED,
    JobState.FAILURE: BoxState.FAILED,
    JobState.REVOKED: BoxState.REVOKED,
}


class Found(NamedTuple):
    """The newest job that stands for an id."""

    id: str
    record: Record | None
    """As operators may see it, with no result, arguments or traceback."""
    earlier: list[str]
    is_lost: bool = False


class Reading:
    """Reads each record once, so that the parts of a picture agree with each other."""

    def __init__(
        self, jobs: Jobs, pages: Mapping[str, int], patience: float, is_lost: IsLost
    ) -> None:
        self.backend = jobs._client.session().backend
        self.store = self.backend.store
        self.settings = jobs._client.settings
        self.boxes_left = _MAX_BOXES
        self.is_partial = False
        self.notes: dict[str, None] = {}
        """The keys are sentences for the operator."""
        self._secrecy = jobs._secrecy
        self._is_lost = is_lost
        self._pages = pages
        self._patience = patience
        self._deadline: float | None = None
        self._found: dict[tuple[str, bool], Found] = {}
        self._reads = 0
        self._largest = 1

    @property
    def has_time(self) -> bool:
        """The clock starts with the first question, so even a slow store allows some progress."""
        self._deadline = self._deadline or time.monotonic() + self._patience
        return time.monotonic() < self._deadline

    @property
    def batch(self) -> int:
        """How many records to ask for at once. A record holds its result, which may be huge."""
        return max(1, min(_MAX_BATCH, _FIRST_BATCH + self._reads, _BATCH_BYTES // self._largest))

    async def each(self, read: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
        found: list[R] = []
        while len(found) < len(items):
            found += await together([*map(read, items[len(found) : len(found) + self.batch])])
        return found

    def window(self, key: str, total: int, size: int, wanted: int = 0) -> tuple[Window, range]:
        """Choose the parts to show: the page that was asked for, or else the one with `wanted`."""
        page = max(0, min(self._pages.get(key, wanted // size), (total - 1) // size))
        shown = range(page * size, min(total, (page + 1) * size))
        if self.boxes_left <= 0 and key not in self._pages:
            shown = range(0)
        self.boxes_left -= len(shown)
        return Window(key, total, page, size), shown

    async def find(self, id: str, seeks_letter: bool = True) -> Found:
        """`seeks_letter` takes further reads, for a job whose record may have expired."""
        if (found := self._found.get((id, seeks_letter))) is None:
            found = self._found[id, seeks_letter] = await self._find(id, seeks_letter)
        return found

    async def record(self, id: str, seeks_letter: bool = True) -> Record | None:
        body = await self.store.read(id)
        self._reads, self._largest = self._reads + 1, max(self._largest, len(body or b""))
        record = following.record_in(id, body) or (body and _forgotten(id, body))
        if not record and seeks_letter:
            record = await history.read_failed(self.store, id)
        return self.slim(record) if record else None

    def slim(self, record: Record) -> Record:
        shown = redacted(record, self._secrecy.hides(record))
        return replace(
            shown,
            result=NO_RESULT,
            args=UNKNOWN_ARGS,
            kwargs=UNKNOWN_ARGS,
            earlier=(),
            safe_failure=None,
            failure=shown.failure and shown.failure.brief(),
            hidden=shown.hides_arguments or _has_secret(shown),
        )

    def found(self, id: str, record: Record | None, earlier: list[str]) -> Found:
        if record is None or record.state is not JobState.STARTED:
            return Found(id, record, earlier)
        return Found(id, record, earlier, self._is_lost(id, record.worker, record.started))

    async def _find(self, id: str, seeks_letter: bool) -> Found:
        record = await self.record(id, seeks_letter)
        if has_failed(record) if record else seeks_letter:
            token = record.token if record else "" if lineage.is_generated(id) else None
            if newest := await resuming.continuation(self.store, self.settings, id, token):
                is_named = lineage.origin(id) != lineage.origin(newest.id)
                earlier = lineage.earlier(newest.id)
                earlier = [id, *earlier[1:]] if is_named else earlier
                return self.found(newest.id, await self.record(newest.id), earlier)
        return self.found(id, record, lineage.earlier(id))


def box_of(found: Found) -> Box:
    """Return the box of a job that has a record."""
    record = found.record
    assert record is not None
    box = Box(
        "call",
        record.task,
        _STATES[record.state],
        id=found.id,
        earlier=found.earlier,
        queue=record.sent_to,
        attempt=record.attempt,
        started_at=record.started,
        ended_at=record.at if record.state.final and record.at else None,
        error=str(record.failure) if record.failure else None,
        waiting_for=previews.waits(record.waiting_for, record.hidden),
        is_durable=bool(record.journal),
        has_begun=True,
    )
    if found.is_lost:
        box.state, box.note = BoxState.RETRYING, "Its worker was lost while it ran."
    elif record.state is JobState.STARTED and (progress := record.progress):
        box.progress = replace(progress, message="") if record.hidden else progress
    if box.state in (BoxState.QUEUED, BoxState.RETRYING) and (record.due or 0) > time.time():
        box.until = record.due
        box.state = BoxState.DELAYED if box.state is BoxState.QUEUED else box.state
    if has_failed(record):
        box.state = BoxState.FAILED
    elif record.failure == records.REVOKED:
        box.error = None
    return box


def box_of_job(job: Found) -> Box:
    """Like `box_of`, for a job outside an outline. A stopped chain's has another step's error."""
    box = box_of(job)
    assert job.record is not None
    if status_of(job.record).never_ran:
        box.state, box.note = BoxState.NEVER_RAN, "An earlier step of its chain did not succeed."
        box.error, box.ended_at = None, None
    return box


def _has_secret(shown: Record) -> bool:
    """Whether a secret is among arguments that are otherwise shown."""
    return shown.safe_failure is not None or HIDDEN.encode() in b"%b%b" % (shown.args, shown.kwargs)


def _forgotten(id: str, tombstone: bytes) -> Record | None:
    """`job.forget()` leaves only the state in which the job ended."""
    for state in FINAL_STATES:
        if tombstone.startswith(following.tombstone(state, "")):
            token = tombstone.rpartition(b" ")[2].decode()
            return Record(records.VERSION, id=id, token=token, task="", state=state, step=2, at=0)
    return None
