"""The application's own database transaction, as a driver sees it."""

from abc import ABC, abstractmethod


class Transaction(ABC):
    """Wraps what was given as `options(transaction=...)`, whichever library it comes from."""

    def __init__(self, source: object) -> None:
        self.source = source
        """The session or connection. Two transactions are the same if their sources are."""

    def pinned(self) -> "Transaction":
        """Return this for one send, which then raises rather than outlive the open transaction.

        Call it before the send first waits. While it waits, another asyncio task may roll back.
        """
        return self

    @abstractmethod
    async def select(self, expression: str, argument: str) -> str:
        """Run `SELECT expression` in the transaction, and return its value, which is text.

        The expression has `$1` once, for the ASCII `argument`, and no `%`, `:` or `?`.
        The library's own errors pass through, for the application to handle as it always does.
        """
