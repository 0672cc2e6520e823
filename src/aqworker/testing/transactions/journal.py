"""What became of a send, judged by the commits and rollbacks that followed it on a connection."""

import contextlib
from collections.abc import Callable
from enum import Enum, auto
from typing import Any
from unittest import mock

from aqworker.testing.transactions.marks import Fate, Mark

_ATTRIBUTE = "_aqworker_journal"


class TransactionStep(Enum):
    SAVEPOINT = auto()
    RELEASE = auto()
    ROLLBACK_TO = auto()
    COMMIT = auto()
    ROLLBACK = auto()


class TransactionLog:
    """The steps that one of an ORM's connections has completed.

    It wraps the connection's methods, since the ORMs' hooks tell too little. SQLAlchemy's event
    comes before a commit, which may yet fail. Django's `on_commit` never runs in a TestCase, or
    after an earlier hook has raised, and it misses a `savepoint_rollback`.
    """

    def __init__(self, connection: Any) -> None:
        self.steps: list[tuple[TransactionStep, object]] = []
        """Each with its savepoint's name, if it has one."""
        self._connection = connection

    @classmethod
    def of(
        cls, connection: Any, methods: dict[str, TransactionStep], undo: contextlib.ExitStack
    ) -> "TransactionLog":
        """Return the connection's journal, which lasts until `undo` closes."""
        journal: TransactionLog | None = getattr(connection, _ATTRIBUTE, None)
        if journal is None:
            journal = cls(connection)
            undo.enter_context(mock.patch.object(connection, _ATTRIBUTE, journal, create=True))
            for name, step in methods.items():
                recording = journal._recording(step, getattr(connection, name))
                undo.enter_context(mock.patch.object(connection, name, recording))
        return journal

    def mark(self, outermost: object) -> Mark:
        """Mark the present point of the transaction.

        Many tests run inside a transaction that never commits. So the release of `outermost`,
        which the application takes for its transaction, counts as a commit.
        """
        start = len(self.steps)
        return Mark(self._connection, lambda: _fate(self.steps[start:], outermost))

    def _recording(
        self, step: TransactionStep, method: Callable[..., object]
    ) -> Callable[..., object]:
        def record(*args: object, **kwargs: object) -> object:
            done = (
                TransactionStep.ROLLBACK
                if step is TransactionStep.COMMIT and self._has_failed()
                else step
            )
            try:
                result = method(*args, **kwargs)
            except Exception:
                if step is TransactionStep.COMMIT:
                    self.steps.append((TransactionStep.ROLLBACK, None))
                raise
            self.steps.append((done, result or next(iter((*args, *kwargs.values())), None)))
            return result

        return record

    def _has_failed(self) -> bool:
        """After an error, PostgreSQL takes a commit for a rollback, and does not complain."""
        try:
            with contextlib.closing(self._connection.connection.cursor()) as cursor:
                cursor.execute("SELECT 1")
        except Exception:
            return True
        return False


def _fate(steps: list[tuple[TransactionStep, object]], outermost: object) -> Fate:
    fate, later_savepoints = Fate.OPEN, set()
    for step, name in steps:
        match step:
            case TransactionStep.SAVEPOINT:
                later_savepoints.add(name)
            case TransactionStep.RELEASE if name == outermost:
                fate = Fate.COMMITTED
            case TransactionStep.ROLLBACK_TO if name not in later_savepoints:
                return Fate.ROLLED_BACK
            case TransactionStep.ROLLBACK:
                return Fate.ROLLED_BACK
            case TransactionStep.COMMIT:
                return Fate.COMMITTED
    return fate
