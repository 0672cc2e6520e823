"""Following SQLAlchemy's transactions."""

import contextlib

from sqlalchemy import Connection, event, literal_column, select
from sqlalchemy.orm import Session

from aqworker.client.transactions.sqlalchemy import (
    AsyncSqlalchemyAdapter,
    SqlalchemyAdapter,
    connection_of,
)
from aqworker.testing.transactions.journal import TransactionLog, TransactionStep
from aqworker.testing.transactions.marks import Fate, Mark

_METHODS = {
    "_savepoint_impl": TransactionStep.SAVEPOINT,
    "_rollback_to_savepoint_impl": TransactionStep.ROLLBACK_TO,
    "_commit_impl": TransactionStep.COMMIT,
    "_commit_twophase_impl": TransactionStep.COMMIT,
    "_rollback_impl": TransactionStep.ROLLBACK,
    "_rollback_twophase_impl": TransactionStep.ROLLBACK,
}


async def mark(
    adapter: SqlalchemyAdapter | AsyncSqlalchemyAdapter, undo: contextlib.ExitStack
) -> Mark:
    return await adapter.apply(lambda target: _mark(target, undo))


def _mark(target: Connection | Session, undo: contextlib.ExitStack) -> Mark:
    connection = connection_of(target)
    connection.execute(select(literal_column("1"))).close()  # begins, or fails, as a send would
    if connection._is_autocommit_isolation():
        return Mark(connection, lambda: Fate.COMMITTED)
    journal = TransactionLog.of(connection, _METHODS, undo)
    if not isinstance(target, Session):
        return journal.mark(outermost=None)

    # A session that has joined a test's transaction commits nothing, or only a savepoint.
    def after_commit(session: Session) -> None:
        if not session.in_nested_transaction():
            journal.steps.append((TransactionStep.RELEASE, session))

    event.listen(target, "after_commit", after_commit)
    undo.callback(event.remove, target, "after_commit", after_commit)
    return journal.mark(outermost=target)
