"""The application's own database transaction, as a driver sees it."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager


class Transaction(ABC):
    """Wraps what was given as `options(transaction=...)`, whichever library it comes from."""

    def __init__(self, source: object) -> None:
        self.source = source
        """The session or connection. Two transactions are the same if their sources are."""

    @abstractmethod
    def turn(self) -> AbstractAsyncContextManager["Transaction"]:
        """Hold the connection for the statements of one send, and give what to run them on.

        Enter it before the send first waits. If another asyncio task then ends the transaction,
        `select` raises EnqueueFailed, and does not run outside it.
        """

    @abstractmethod
    async def select(self, expression: str, argument: str) -> str:
        """Run `SELECT expression` in the transaction, and return its value, which is text.

        The expression has `$1` once, for the ASCII `argument`, and no `%`, `:` or `?`.
        The library's own errors pass through, for the application to handle as it always does.
        """
