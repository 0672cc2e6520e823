"""Following Django's transactions, and letting tasks into the one around a TestCase."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from django import db
from django.conf import settings
from django.db.transaction import Atomic

from aqworker.client.transactions.django import DjangoAdapter
from aqworker.runtime import green
from aqworker.testing.transactions.journal import TransactionLog, TransactionStep
from aqworker.testing.transactions.marks import Fate, Mark

_METHODS = {
    "savepoint": TransactionStep.SAVEPOINT,
    "savepoint_commit": TransactionStep.RELEASE,
    "savepoint_rollback": TransactionStep.ROLLBACK_TO,
    "_commit": TransactionStep.COMMIT,
    "_rollback": TransactionStep.ROLLBACK,
    "_close": TransactionStep.ROLLBACK,
}


async def mark(adapter: DjangoAdapter, undo: contextlib.ExitStack) -> Mark:
    return await adapter.run(lambda: _mark(adapter.connection, undo))


def _mark(connection: Any, undo: contextlib.ExitStack) -> Mark:
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")  # fails as a send would, for example after `set_rollback`
    around = _blocks_of_the_test(connection)
    if len(connection.atomic_blocks) == around and (around or connection.get_autocommit()):
        return Mark(connection, lambda: Fate.COMMITTED)
    journal = TransactionLog.of(connection, _METHODS, undo)
    if not around:
        return journal.mark(outermost=object())
    # The test's first block is the transaction, and every other block has an entry here.
    if savepoint := connection.savepoint_ids[around - 1]:
        return journal.mark(outermost=savepoint)
    followed = journal.mark(outermost=object())

    def fate() -> Fate:
        """An `atomic(savepoint=False)`, as in `delete()`, ends with no statement."""
        has_ended = connection.savepoint_ids[around - 1 : around] != [None]
        if (fate := followed.fate()) is Fate.OPEN and has_ended and not connection.needs_rollback:
            return Fate.COMMITTED
        return fate

    return Mark(connection, fate)


def _blocks_of_the_test(connection: Any) -> int:
    """Count the `atomic` blocks that TestCase, and so pytest-django, has put around the test."""
    return sum(block._from_testcase for block in connection.atomic_blocks)


@contextlib.contextmanager
def lending_connections() -> Iterator[None]:
    """Let every thread use this one's connections, if only those can see the test's rows.

    The threads take turns, for a statement or for a whole `atomic` block.
    """
    used = db.connections.all(initialized_only=True) if settings.configured else []
    if not any(map(_blocks_of_the_test, used)):
        yield
        return
    lent = {each.alias: each for each in db.connections.all()}
    turn = green.native("_thread", "RLock")()
    enter, leave = Atomic.__enter__, Atomic.__exit__

    def execute_in_turn(execute: Callable[..., object], *arguments: Any) -> object:
        with turn:
            return execute(*arguments)

    def enter_in_turn(block: Any) -> None:
        with turn:
            enter(block)
            turn.acquire()

    def leave_in_turn(block: Any, *exc_info: Any) -> None:
        try:
            leave(block, *exc_info)
        finally:
            turn.release()

    with contextlib.ExitStack() as stack:
        for connection in lent.values():
            connection.inc_thread_sharing()
            stack.callback(connection.dec_thread_sharing)
            stack.enter_context(connection.execute_wrapper(execute_in_turn))
            # `close_old_connections` takes a connection that is in a transaction for a broken one.
            stack.enter_context(mock.patch.object(connection, "close_if_unusable_or_obsolete"))
        stack.enter_context(mock.patch.object(Atomic, "__enter__", enter_in_turn))
        stack.enter_context(mock.patch.object(Atomic, "__exit__", leave_in_turn))
        shared = SimpleNamespace(**lent)
        stack.enter_context(mock.patch.object(db.connections, "_connections", shared))
        yield
