"""Helpers for tests that enqueue in a transaction."""

import contextlib


@contextlib.asynccontextmanager
async def rolled_back(connection):
    transaction = connection.transaction()
    await transaction.start()
    yield
    await transaction.rollback()


@contextlib.contextmanager
def undeletable(server, namespace):
    """A relay then gets as far as one that dies after its publish. Yields a count of its tries."""
    server.call(f"""
        CREATE SEQUENCE {namespace}_tries;
        CREATE FUNCTION {namespace}() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM nextval(''public.{namespace}_tries''); RETURN NULL; END';
        CREATE TRIGGER {namespace} BEFORE DELETE ON aqworker.outbox
        FOR EACH ROW WHEN (OLD.ns = '{namespace}') EXECUTE FUNCTION {namespace}()
    """)
    try:
        yield lambda: server.call(f"SELECT last_value * is_called::int FROM {namespace}_tries")[0][
            0
        ]
    finally:
        server.call(f"DROP FUNCTION {namespace} CASCADE; DROP SEQUENCE {namespace}_tries")
