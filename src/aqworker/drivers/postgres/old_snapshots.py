"""Telling the operator of a snapshot that keeps vacuum from cleaning our tables."""

import asyncio
import contextlib
import logging
import time
from typing import NoReturn

from aqworker.drivers.postgres.connection.pool import Pool
from aqworker.errors import AqworkerError

logger = logging.getLogger("aqworker")

_INTERVAL = 60.0
_OLD_AFTER = 600.0
# A transaction that has written holds vacuum back with its id, even with no snapshot.
# Every later snapshot, in any database, inherits that id, so the writer comes first.
# A standby's feedback comes from a session with no database.
_OLDEST = """
    SELECT horizon::text, pid, application_name
    FROM pg_stat_activity,
        LATERAL (VALUES (backend_xid, true), (backend_xmin, false)) AS held (horizon, is_writer)
    WHERE horizon IS NOT NULL AND pid <> pg_backend_pid()
      AND (is_writer OR coalesce(datname, current_database()) = current_database())
    ORDER BY age(horizon) DESC, is_writer DESC, pid LIMIT 1
"""


async def report_old_snapshots(pool: Pool) -> NoReturn:
    """It times a snapshot itself, since only a privileged role is shown when one was taken."""
    known, since, old_after = None, 0.0, _OLD_AFTER
    while True:
        await asyncio.sleep(_INTERVAL)
        with contextlib.suppress(AqworkerError):  # the worker's other parts report an outage
            [(horizon, pid, application)] = await pool.fetch(_OLDEST) or [(None, None, None)]
            if horizon is None or horizon != known:
                known, since, old_after = horizon, time.monotonic(), _OLD_AFTER
            elif (age := time.monotonic() - since) >= old_after:
                old_after *= 2
                logger.warning(
                    "process %d (%r) on %s has held a transaction or a snapshot for at least "
                    "%.0f min. Until it ends, vacuum cannot remove finished tasks, "
                    "and the tables grow",
                    pid,
                    application,
                    pool.url,
                    age / 60,
                )
