"""What stands in for the store where the broker cannot be one and no other is set."""

import asyncio
from collections.abc import Sequence
from typing import Any, NoReturn

from aqworker.drivers.gates import Gates
from aqworker.drivers.store import Entry, Store
from aqworker.errors import no_store


async def _nothing(*_: Any, **__: Any) -> None:
    return None


async def _empty(*_: Any, **__: Any) -> list[Any]:
    return []


async def _zero(*_: Any, **__: Any) -> int:
    return 0


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise no_store("this task")


class _NoGates(Gates):
    take_lease = release = unpark = forget_turns = _nothing
    held = wake = purge = _empty
    count = _zero
    acquire = park = take_turn = _refuse


class NoStore(Store):
    """Reads find nothing and writes are dropped, so callers need not ask whether there is a store.

    What would be wrong without a store, such as a claim, raises. A driver adds the revocations.
    """

    keeps_records = False

    def __init__(self) -> None:
        self.gates = _NoGates()

    connect = read = expire = overwrite = unlist_claim = _nothing
    claims = _empty
    claim = list_claim = time_left = follow = join = joined = _refuse

    def write(self, entries: Sequence[Entry]) -> asyncio.Future[Any]:
        return asyncio.gather()

    _write = write
