"""Finding out whether a transaction can write to the outbox, by a statement that cannot fail.

Any SQL error would abort the application's transaction. So this statement names none of our
objects, which another database may lack. It asks about them by their object ids.
"""

from typing import NamedTuple

from aqworker.drivers.postgres.connection.connection import PostgresConnection
from aqworker.drivers.postgres.connection.refusals import ReadOnly
from aqworker.drivers.transaction import Transaction
from aqworker.errors import InvalidArgument

# Hosts have many names, and a copy of a database has the same contents, so neither would do.
_IDENTITY = "concat(extract(epoch FROM pg_postmaster_start_time()), ' ', md5(current_database()))"
_OBJECTS = f"""
    SELECT current_setting('transaction_read_only') = 'on', {_IDENTITY},
           n.oid, 'aqworker.enqueue'::regproc::oid, 'aqworker.outbox'::regclass::oid,
           ARRAY(SELECT oid FROM pg_class WHERE relnamespace = n.oid AND relname = ANY ($1))
    FROM pg_namespace n WHERE nspname = 'aqworker'
"""
_PROBLEMS = {
    "elsewhere": "leads to another database ({name!r}) or server than {url}. Give a connection to "
    "that database, or set outbox_url to the URL of this one",
    "replica": "leads to a read-only replica. Give a connection to the primary, {url}",
    "read-only": "is a read-only transaction, so it cannot hold a task",
    "denied": "belongs to the role {name!r}, which may not enqueue. As the owner of aqworker's "
    "tables, run SELECT aqworker.grant_to({name!r})",
}


class _Question(NamedTuple):
    expression: str
    identity: str


class Probe:
    def __init__(self, connection: PostgresConnection, tables: list[str]) -> None:
        self._postgres = connection
        self._tables = tables
        self._question: _Question | None = None

    async def check(self, transaction: Transaction) -> None:
        if self._question is not None and await transaction.select(*self._question) == "ok":
            return
        # The server may have restarted or failed over, or the schema may have been made anew.
        self._question = question = await self._ask_own_connection()
        verdict, _, name = (await transaction.select(*question)).partition(" ")
        if verdict != "ok":
            problem = _PROBLEMS[verdict].format(name=name, url=self._postgres.url)
            raise InvalidArgument(f"the option 'transaction' {problem}. Nothing was enqueued")

    async def _ask_own_connection(self) -> _Question:
        (found,) = await self._postgres.fetch(_OBJECTS, self._tables)
        is_read_only, identity, schema, function, outbox, tables = found
        if is_read_only:  # then it is an outage, and no mistake of the caller's
            self._postgres.drop()
            raise ReadOnly(self._postgres.url)
        rights = [("schema", schema, "USAGE"), ("function", function, "EXECUTE")]
        rights += [("table", outbox, "SELECT"), *(("table", each, "INSERT") for each in tables)]
        has_rights = " AND ".join(
            f"has_{kind}_privilege(CAST({oid:d} AS oid), '{right}')" for kind, oid, right in rights
        )
        expression = f"""CASE
            WHEN pg_is_in_recovery() THEN 'replica'
            WHEN {_IDENTITY} <> $1 THEN concat('elsewhere ', current_database())
            WHEN current_setting('transaction_read_only') = 'on' THEN 'read-only'
            WHEN {has_rights} THEN 'ok'
            ELSE concat('denied ', current_user)
        END"""
        return _Question(expression, identity)
