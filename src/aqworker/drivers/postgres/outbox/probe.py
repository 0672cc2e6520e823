"""Finding out whether a transaction can write to the outbox, by a statement that cannot fail.

Any SQL error would abort the application's transaction. So this statement names our objects only
as text, since another database may lack them.
"""

import asyncio
import hashlib
from urllib.parse import unquote, urlsplit

from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.connection.refusals import ReadOnly
from aqworker.drivers.transaction import Transaction
from aqworker.errors import InvalidArgument
from aqworker.runtime.timing import mark_retrieved, spawn, stop

_NAME = "md5(current_database())"
# Hosts have many names, and a copy of a database has the same contents, so neither would do.
_IDENTITY = f"concat(CAST(date_part('epoch', pg_postmaster_start_time()) * 1e6 AS bigint), {_NAME})"
_IS_READ_ONLY = "current_setting('transaction_read_only') = 'on'"
_PATIENCE = 1.0

_PROBLEMS = {
    "elsewhere": "leads to another database ({name!r}) or server than {url}. Give a connection to "
    "that database, or set outbox_url to the URL of this one",
    "replica": "leads to a read-only replica. Give a connection to the primary, {url}",
    "read-only": "is a read-only transaction, so it cannot hold a task",
    "denied": "belongs to the role {name!r}, which may not enqueue. As the owner of aqworker's "
    "tables, run SELECT aqworker.grant_to({name!r})",
}


class Probe:
    def __init__(self, connection: PostgresConnection, tables: list[str]) -> None:
        """`tables` are those that a send inserts into."""
        self._postgres = connection
        self._by_identity = _verdict(_IDENTITY, tables)
        self._by_name = f"""CASE
            WHEN EXISTS (SELECT FROM pg_namespace WHERE nspname = 'aqworker')
            THEN {_verdict(_NAME, tables)} ELSE 'new'
        END"""
        self._identity: str | None = None
        self._learning: asyncio.Task[str] | None = None

    async def learn(self) -> str:
        """Ask our own connection which database is the right one."""
        # Naming a table has the schema made again, if it has been dropped.
        query = f"SELECT {_IDENTITY}, {_IS_READ_ONLY} FROM aqworker.migrations LIMIT 1"
        [(identity, is_read_only)] = await self._postgres.fetch(query)
        if is_read_only:  # then it is an outage, and no mistake of the caller's
            self._postgres.drop()
            raise ReadOnly(self._postgres.url)
        self._identity = identity
        return str(identity)

    async def check(self, transaction: Transaction) -> None:
        if self._identity and await transaction.select(self._by_identity, self._identity) == "ok":
            return
        # This is the first use, or the server may have restarted or failed over.
        if self._learning is None or self._learning.done():
            self._learning = spawn(self.learn())
            self._learning.add_done_callback(mark_retrieved)
        learning = self._learning
        await asyncio.wait([learning], timeout=_PATIENCE)
        # Behind a pooler, the transactions that wait here may hold all the sessions that there are.
        if not learning.done() and await self._has_right_name(transaction):
            return
        answer = await transaction.select(self._by_identity, await asyncio.shield(learning))
        verdict, _, name = answer.partition(" ")
        if verdict != "ok":
            problem = _PROBLEMS[verdict].format(name=name, url=self._postgres.url)
            raise InvalidArgument(f"the option 'transaction' {problem}. Nothing was enqueued")

    async def close(self) -> None:
        await stop(self._learning)

    async def _has_right_name(self, transaction: Transaction) -> bool:
        name = unquote(urlsplit(self._postgres.url.address).path[1:])
        digest = hashlib.md5(name.encode(), usedforsecurity=False).hexdigest()
        return await transaction.select(self._by_name, digest) == "ok"


def _verdict(identity: str, tables: list[str]) -> str:
    """Return SQL that gives `ok` or a key of _PROBLEMS, if `$1` is what `identity` should be."""
    rights = [("outbox", "SELECT"), ("migrations", "SELECT"), *((t, "INSERT") for t in tables)]
    has_rights = " AND ".join(
        f"has_table_privilege(to_regclass('aqworker.{table}'), '{right}')"
        for table, right in rights
    )
    denied = "concat('denied ', current_user)"
    return f"""CASE
        WHEN pg_is_in_recovery() THEN 'replica'
        WHEN {identity} <> $1 THEN concat('elsewhere ', current_database())
        WHEN {_IS_READ_ONLY} THEN 'read-only'
        WHEN NOT has_schema_privilege(to_regnamespace('aqworker'), 'USAGE') THEN {denied}
        WHEN {has_rights} AND has_function_privilege(to_regproc('aqworker.enqueue'), 'EXECUTE')
        THEN 'ok' ELSE {denied}
    END"""
