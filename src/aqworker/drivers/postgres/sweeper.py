"""Deleting expired rows, whichever namespace they are in. 39_sweep.sql has the logic."""

import asyncio
import logging
import random
from collections import defaultdict
from datetime import UTC, datetime
from typing import NoReturn

from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.connection.refusals import Refused
from aqworker.drivers.postgres.floor import Floor
from aqworker.errors import AqworkerError, ImproperlyConfigured
from aqworker.runtime.timing import spawn, stop

logger = logging.getLogger("aqworker")

TABLES = (
    *("broadcasts", "dead", "serials"),
    *("entries", "listed_claims", "revocations", "join_members"),
    *("failures", "retired_arguments"),
    *("keyed_jobs", "keyed_lines", "keyed_gates"),
)
_CHORES = (*(f"sweep('{table}', $1)" for table in TABLES), "sweep_journals($1)")

_INTERVAL = 10.0
_REST = 0.05
"""The pause between the steps of a long sweep. A step takes about as long."""


class Sweeper:
    """Runs in every worker. Of those that reach a table together, all but one leave it alone."""

    def __init__(self, connection: PostgresConnection) -> None:
        self._postgres = connection
        self._floors: dict[str, Floor[datetime]]
        self._floors = defaultdict(lambda: Floor(datetime.fromtimestamp(0, UTC)))
        self._has_warned = False
        self._task: asyncio.Task[NoReturn] | None = None

    def start(self) -> None:
        self._task = self._task or spawn(self._run())

    async def close(self) -> None:
        await stop(self._task)

    async def sweep(self, chores: tuple[str, ...] = _CHORES) -> tuple[str, ...]:
        """Take one step of each chore, and return the chores that have more to do."""
        return tuple([chore for chore in chores if await self._step(chore)])

    async def _run(self) -> NoReturn:
        clock = asyncio.get_running_loop().time
        while True:
            next_round = clock() + _INTERVAL * random.uniform(0.5, 1.5)
            unfinished = await self.sweep()
            while unfinished and clock() < next_round:
                await asyncio.sleep(_REST)
                unfinished = await self.sweep(unfinished)
            await asyncio.sleep(next_round - clock())

    async def _step(self, chore: str) -> bool:
        floor = self._floors[chore]
        try:
            query = f"SELECT * FROM aqworker.{chore}"
            ((reached, more),) = await self._postgres.fetch(query, floor.start())
        except AqworkerError as error:
            # The worker's other parts report an outage.
            if isinstance(error, Refused | ImproperlyConfigured) and not self._has_warned:
                logger.warning("expired rows could not be deleted, and may pile up: %s", error)
                self._has_warned = True
            return False
        if reached is not None:
            floor.advance(reached)
        return bool(more)
