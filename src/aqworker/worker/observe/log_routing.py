"""Which handlers get a log record, in a process that runs tasks.

An app may configure logging at any time, and that discards handlers and their filters. So what
must outlast it is not kept among them: it is applied to each record, in `Logger.handle`.
"""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from aqworker.context import running_job


class Route(Protocol):
    """Chooses handlers in place of Python's own walk from a logger up to the root."""

    def handlers(self, logger: logging.Logger, level: int) -> list[logging.Handler]:
        """Return the handlers for a record of this logger and level."""


@dataclass(frozen=True)
class OwnLog:
    """The worker's own handler, and when it takes a record."""

    handler: logging.Handler
    replaces_console: bool
    """Whether a flag has asked for it. Otherwise it only shows what the app's set-up does not."""

    def handlers(self, logger: logging.Logger, level: int) -> list[logging.Handler]:
        """Return the app's handlers and perhaps the worker's, but only one for the console."""
        apps = [each for each in usual_handlers(logger) if each is not self.handler]
        consoles = [each for each in apps if _is_console(each)]
        reaches_root = logging.root in _lineage(logger)
        if self.replaces_console and (reaches_root or consoles or not apps):
            return [*(each for each in apps if each not in consoles), self.handler]
        on_root = self.handler in logging.root.handlers or not logging.root.handlers
        is_printed = any(each.level <= level for each in consoles)
        if not apps or (reaches_root and on_root and not is_printed):
            return [*apps, self.handler]
        return apps


class _Patches:
    """Applied while any block lasts, since a program may run several workers at once."""

    def __init__(self) -> None:
        self.route: Route | None = None
        self._blocks = 0
        self._lock = threading.Lock()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._blocks += 1
            if self._blocks == 1:
                self._wrap_handle()
                keep_enabled(ours := logging.getLogger("aqworker"))
                self._undo.callback(delattr, ours, "isEnabledFor")

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._blocks -= 1
            if self._blocks == 0:
                self._undo.close()

    def _wrap_handle(self) -> None:
        usual = logging.Logger.handle

        def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
            stamp_with_job(record)
            if self.route is not None:
                logger = with_handlers(logger, self.route.handlers(logger, record.levelno))
            usual(logger, record)

        logging.Logger.handle = handle  # type: ignore[method-assign, assignment]
        self._undo.callback(setattr, logging.Logger, "handle", usual)


for_tasks = _Patches()
"""Within this block every record names its job, and the `aqworker` logger cannot be disabled."""


def take_over(route: Route) -> None:
    """In a process that is aqworker's own, stay in `for_tasks`, and send each record by a route."""
    for_tasks.__enter__()
    for_tasks.route = route


def own_log() -> OwnLog | None:
    """Return the worker's own log. A worker that is embedded in a program has none."""
    return for_tasks.route if isinstance(for_tasks.route, OwnLog) else None


def keep_enabled(logger: logging.Logger) -> None:
    """Exempt a logger from `dictConfig` and `fileConfig`, which disable all they do not name."""

    def is_enabled_for(level: int) -> bool:
        logger.disabled = False
        return type(logger).isEnabledFor(logger, level)

    vars(logger)["isEnabledFor"] = is_enabled_for


def stamp_with_job(record: logging.LogRecord) -> None:
    """Give a record `task_name` and `task_id`. A record factory would clash with `extra=`."""
    job = running_job.get()
    vars(record).setdefault("task_name", job and job.task)
    vars(record).setdefault("task_id", job and job.id)


def with_handlers(logger: logging.Logger, handlers: list[logging.Handler]) -> logging.Logger:
    """Return a stand-in for a logger. Error reporters that patch `Logger` hear it as usual."""
    stand_in = object.__new__(type(logger))
    vars(stand_in).update(vars(logger), handlers=handlers, propagate=False)
    return stand_in


def _lineage(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    """Yield a logger, and each that its records propagate to."""
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def usual_handlers(logger: logging.Logger) -> list[logging.Handler]:
    """Return the handlers to which Python would offer this logger's records."""
    return [handler for each in _lineage(logger) for handler in each.handlers]


def all_loggers() -> list[logging.Logger]:
    """Return every logger that exists, with the root first."""
    known = [logging.root, *logging.root.manager.loggerDict.values()]
    return [each for each in known if isinstance(each, logging.Logger)]


def _is_console(handler: logging.Handler) -> bool:
    """Return whether a handler writes to standard output or standard error."""
    streams = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    return isinstance(handler, logging.StreamHandler) and handler.stream in streams
