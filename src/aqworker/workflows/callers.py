"""Telling a durable job how the work of its `run` has ended. Safe to repeat."""

import contextlib
import time

from msgspec import Raw
from msgspec.structs import replace

from aqworker.config import names
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.journals import EncodedEntry, PostResult, PostTerms
from aqworker.durable import waking
from aqworker.errors import InvalidArgument, TooLargeForServer
from aqworker.formats.journal import VERSION, JournalEntry, Kind
from aqworker.formats.message import Caller, Flow, Message, encode
from aqworker.formats.records import Failure
from aqworker.workflows import steps
from aqworker.workflows.generations import Generations

MAX_DEPTH = 50
"""Each message lists the revocations of all the callers above it."""

_NO_LIMIT = 2**50


def flow_of(step: Message) -> Flow | None:
    """Return the workflow that a `run` has sent, if the step is part of one."""
    return step.flows[-1] if step.flows and step.flows[-1].caller else None


def caller_of(step: Message) -> Caller | None:
    return step.flows[-1].caller if step.flows else None


def nested(caller: Caller, job: Message) -> Caller:
    """Give a caller its depth. `job` is the caller's own message."""
    above = caller_of(job)
    if (depth := above.depth + 1 if above else 0) >= MAX_DEPTH:
        raise InvalidArgument(
            f"the step {caller.step!r} cannot be sent: runs can be nested at most {MAX_DEPTH} "
            "deep. To repeat work, call run() in a loop, or enqueue the next job"
        )
    return replace(caller, depth=depth)


class Callers:
    """A caller waits until it is told. So a brief failure is posted even to a full journal."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._generations = Generations(backend.store, settings)
        self._max_bytes = settings.journal_max_bytes

    async def tell_result(self, flow: Flow, step: Message, result: Raw) -> None:
        origin, flow = flow.id, await self._generations.current(flow)
        entry = _entry(flow, Kind.SUCCEEDED, value=result)
        if not await self._post(flow, entry, self._max_bytes):
            failure = Failure(
                "JournalError",
                f"the result of the step {entry.name!r} takes {len(result):,} bytes, and does not "
                f"fit in the job's journal, which may have {self._max_bytes:,} bytes in all "
                "(the journal_max_bytes setting)",
            )
            await self._generations.close([origin], "its result does not fit in the journal")
            await self._post(flow, _entry(flow, Kind.FAILED, step.id, failure), _NO_LIMIT)

    async def tell_failure(self, flow: Flow, step: Message, failure: Failure) -> None:
        """Only the first failure counts, until the workflow is resumed and so has a new id."""
        kind = Kind.REVOKED if steps.was_called_off(failure) else Kind.FAILED
        failure = steps.fit_to_share(step, failure)
        if not await self._post(flow, _entry(flow, kind, step.id, failure), self._max_bytes):
            await self._post(flow, _entry(flow, kind, step.id, failure.brief()), _NO_LIMIT)

    async def _post(self, flow: Flow, entry: JournalEntry, max_bytes: int) -> bool:
        """Return False if it does not fit. The number of runs bounds the number of entries."""
        assert flow.caller is not None
        line = EncodedEntry(names.digest(flow.id, entry.kind is Kind.SUCCEEDED), encode(entry))
        terms = PostTerms(None, _NO_LIMIT, max_bytes)
        with contextlib.suppress(TooLargeForServer):
            posted = await waking.post(self._backend, flow.caller.journal, line, terms)
            return posted is not PostResult.FULL
        return False


def _entry(
    flow: Flow, kind: Kind, job: str = "", failure: Failure | None = None, value: Raw | None = None
) -> JournalEntry:
    assert flow.caller is not None
    entry = JournalEntry(
        v=VERSION, kind=kind, name=flow.caller.step, at=time.time(), job=job, failure=failure
    )
    return entry if value is None else replace(entry, value=value)
