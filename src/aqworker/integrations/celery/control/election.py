"""Choosing one of the workers that hear a request to do the work that is needed only once."""

from collections.abc import Sequence
from dataclasses import dataclass

from aqworker.config import names
from aqworker.drivers.backend import Backend
from aqworker.drivers.store import Entry, Space
from aqworker.integrations.celery.control.requests import ControlRequest
from aqworker.runtime.timing import together

_CLAIM_TTL = 30.0


@dataclass(frozen=True, slots=True)
class Election:
    backend: Backend
    member: str
    """This worker's id."""
    audience: str
    """Tells apart Celery apps whose requests reach different workers."""

    async def is_won(self, request: ControlRequest, duty: str) -> bool:
        """Whether this worker is the one, among those that ask, to do a duty for a request."""
        return (await self.are_won([request], duty))[0]

    async def are_won(self, requests: Sequence[ControlRequest], duty: str) -> list[bool]:
        """Like `is_won`, for each of several requests."""
        if self.backend.store.keeps_records:
            return await together([self._claim(request, duty) for request in requests])
        # With no store, the holder of a lock does every such duty. A request for only some workers
        # may not reach the holder, so then each worker that hears it does the duty.
        lock = f"celery-{names.digest(self.audience, duty)}"
        is_wanted = any(request.is_for_all for request in requests)
        has_lock = is_wanted and await self.backend.broker.try_lock(lock)
        return [has_lock or not request.is_for_all for request in requests]

    async def _claim(self, request: ControlRequest, duty: str) -> bool:
        """Safe to repeat, since the claim says whose it is."""
        store, id = self.backend.store, names.digest(request.fingerprint, duty)
        token = names.digest(self.member)
        claim = Entry(id, token, 0, False, _CLAIM_TTL, token.encode(), space=Space.LOCK)
        return await store.claim(claim) is None or await store.read(id, Space.LOCK) == claim.body
