"""Stopping a durable task before its end, in a way that the task cannot overrule."""

import asyncio
from typing import NamedTuple, NoReturn

from aqworker.drivers.journals import JournalWriter
from aqworker.errors import JournalError
from aqworker.formats.records import Awaited


class Suspending(NamedTuple):
    holder: JournalWriter
    seen: int
    waits: dict[str, Awaited]
    """By the name of each step."""
    until: float | None
    """When to wake the job, if nothing has done so by then."""


class Displacement(NamedTuple):
    superseded: bool


Reason = Suspending | Displacement | JournalError


class Halt:
    """The first reason stays, and decides the run's outcome, whatever the task does about it."""

    def __init__(self, root: asyncio.Task[object] | None) -> None:
        self.root = root
        """The asyncio task that runs the job, if its task is a coroutine and has not ended."""
        self.reason: Reason | None = None

    def unwind(self, reason: Reason) -> None:
        """Cancel the task, which no `except Exception` prevents."""
        if self.reason is None:
            self.reason = reason
            if self.root is not None and self.root is not asyncio.current_task():
                self.root.cancel()

    def fail(self, text: str) -> NoReturn:
        """Fail the job, and raise where the task is at fault, for the sake of the traceback."""
        if self.reason is None or type(self.reason) is Suspending:
            self.reason = JournalError(text)
        self.check()
        raise AssertionError("a halted run cannot pass the check")

    def check(self) -> None:
        """Raise if the run must not go on."""
        if isinstance(self.reason, JournalError):
            raise self.reason from None
        if self.reason is not None:
            raise asyncio.CancelledError
