"""What a test has left in a server. Only waiting tasks, pauses and schedules may last for ever."""

import re

import psycopg

_WAITING_KEY = re.compile(
    rb":waitlists:{all}:(?!owners$|paces$)"
    rb"|:journals:{all}:(messages|due|leased|labels|queues)$"
)
_TABLES = """
    SELECT tablename FROM pg_tables WHERE schemaname = 'aqworker' AND tablename <> 'migrations'
"""
_LEASED = "owner IN (SELECT owner FROM aqworker.leases)"
# A table of PostgreSQL that is not named here must have `expires`.
_ENDS_OR_IS_QUEUED = {
    "messages": f"owner IS NULL OR {_LEASED}",
    "outbox": "true",
    "outbox_entries": "true",
    "paused_queues": "true",
    "schedules": "true",
    "schedule_changes": "true",
    "suspensions": "true",
    "suspension_tags": "key IN (SELECT key FROM aqworker.suspensions)",
    "journal_lines": "journal IN (SELECT id FROM aqworker.journals)",
    "journal_items": "journal IN (SELECT id FROM aqworker.journals)",
    "keyed_jobs": f"""CASE stage
        WHEN 'ended' THEN isfinite(expires) WHEN 'held' THEN {_LEASED} ELSE true END""",
    "keyed_bodies": """id IN (
        SELECT body FROM aqworker.keyed_jobs UNION SELECT (next).body FROM aqworker.keyed_jobs)""",
    "keyed_lines": """isfinite(expires)
        OR (tiers[1]).id IN (SELECT tier FROM aqworker.keyed_jobs)""",
    "keyed_gates": """isfinite(expires) OR key IN (
        SELECT gate FROM aqworker.keyed_jobs UNION SELECT gate FROM aqworker.keyed_lines)""",
    "leases": "process IN (SELECT process FROM aqworker.pulses)",
    "pulses": "process IN (SELECT process FROM aqworker.leases)",
}


def holds_waiting_jobs(key):
    """Whether a Redis key is for jobs that wait for a permit, or are suspended."""
    return _WAITING_KEY.search(key) is not None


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
