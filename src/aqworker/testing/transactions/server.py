"""Following a bare driver's transaction, by asking the test's PostgreSQL what became of it."""

import contextlib
import importlib
from dataclasses import dataclass, field
from typing import Any

from aqworker.client.portal import Portal
from aqworker.client.transactions.adapter import as_text
from aqworker.drivers.transaction import Transaction
from aqworker.testing.transactions.marks import Fate, Mark

# A savepoint gets an id of its own once it has written, and the large object is a write that needs
# no table and leaves nothing. Only pg_locks shows that id, and without the upper 32 bits.
_INNERMOST_ID = """
    CASE WHEN lo_unlink(lo_create(CAST(CAST($1 AS text) AS oid))) = 1 THEN (
        SELECT CAST(max(top + ((CAST(CAST(transactionid AS text) AS bigint) - top) & 4294967295))
                    AS text)
        FROM pg_locks, CAST(CAST(pg_current_xact_id() AS text) AS bigint) AS top
        WHERE pid = pg_backend_pid() AND locktype = 'transactionid'
    ) END
"""
_FATES = {"in progress": Fate.OPEN, "committed": Fate.COMMITTED, "aborted": Fate.ROLLED_BACK}
_CONNECT_TIMEOUT = 10


async def mark(adapter: Transaction, library: str) -> Mark:
    id = await adapter.select(_INNERMOST_ID, "0")
    login = (_asyncpg_login if library == "asyncpg" else _libpq_login)(adapter.source)
    return Mark(adapter.source, _Question(library, id, login))


@dataclass(frozen=True)
class _Question:
    """Equal for the sends of one transaction, so that it is asked once for them all.

    It connects anew each time, since a connection that stayed would block DROP DATABASE.
    """

    library: str
    id: str
    login: dict[str, Any] = field(hash=False, repr=False)

    def __call__(self) -> Fate:
        driver = importlib.import_module(self.library)
        if self.library == "asyncpg":
            with contextlib.closing(Portal()) as portal:
                return _FATES[portal.call(lambda: self._ask_asyncpg(driver))]
        with contextlib.closing(driver.connect(**self.login)) as connection:
            cursor = connection.cursor()
            cursor.execute("SELECT pg_xact_status(CAST(%s AS xid8))", [self.id])
            return _FATES[as_text(cursor.fetchone()[0])]

    async def _ask_asyncpg(self, asyncpg: Any) -> str:
        connection = await asyncpg.connect(**self.login, statement_cache_size=0)
        try:
            query = "SELECT pg_xact_status(CAST(CAST($1 AS text) AS xid8))"
            return str(await connection.fetchval(query, self.id))
        finally:
            await connection.close()


def _libpq_login(connection: Any) -> dict[str, Any]:
    info = connection.info
    given = info.get_parameters() if hasattr(info, "get_parameters") else info.dsn_parameters
    secret = {"password": info.password} if info.password else {}
    return {**given, **secret, "connect_timeout": _CONNECT_TIMEOUT}


def _asyncpg_login(connection: Any) -> dict[str, Any]:
    address, given = connection._addr, connection._params
    host, port = (address, None) if isinstance(address, str) else address
    is_encrypted = connection._transport.get_extra_info("ssl_object") is not None
    names = {"user": given.user, "password": given.password, "database": given.database}
    tls = given.ssl if is_encrypted else False
    return {"host": host, "port": port, **names, "ssl": tls, "timeout": _CONNECT_TIMEOUT}
