"""What a test has left in PostgreSQL. A table that is not named here must have `expires`."""

import psycopg

_TABLES = """
    SELECT tablename FROM pg_tables WHERE schemaname = 'aqworker' AND tablename <> 'migrations'
"""
_LEASED = "owner IN (SELECT owner FROM aqworker.leases)"
_ENDS_OR_IS_QUEUED = {
    "messages": f"owner IS NULL OR {_LEASED}",
    "outbox": "true",
    "outbox_entries": "true",
    "waiters": "true",
    "permits": f"isfinite(lapses) OR {_LEASED}",
    "gates": """isfinite(expires)
        OR id IN (SELECT gate FROM aqworker.permits UNION SELECT gate FROM aqworker.waiters)""",
    "leases": "process IN (SELECT process FROM aqworker.pulses)",
    "pulses": "process IN (SELECT process FROM aqworker.leases)",
}


def tables_in_use(server):
    tables = [table for (table,) in server.call(_TABLES)]
    return {table for table in tables if server.call(f"SELECT 1 FROM aqworker.{table} LIMIT 1")}


def clear(server):
    """Empty every table. Return rows, by table, that are no queued work and would never go."""
    immortal = {}
    with psycopg.connect(server.url, autocommit=True) as connection:
        tables = [table for (table,) in connection.execute(_TABLES)]
        for table in tables:
            is_fine = _ENDS_OR_IS_QUEUED.get(table, "isfinite(expires)")
            query = f"SELECT * FROM aqworker.{table} WHERE ({is_fine}) IS NOT TRUE LIMIT 3"
            if rows := connection.execute(query).fetchall():
                immortal[table] = rows
        for table in tables:
            connection.execute(f"DELETE FROM aqworker.{table}")
    return immortal
