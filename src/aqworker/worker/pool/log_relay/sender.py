"""The child's side: it filters and formats in the task's context, and the worker writes."""

import contextlib
import logging
import os
import pickle
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from logging.handlers import MemoryHandler, QueueHandler
from typing import Any

from aqworker.context import running_job
from aqworker.worker.observe import log_routing, logs
from aqworker.worker.observe.log_routing import OwnLog, all_loggers, usual_handlers
from aqworker.worker.pool.log_relay.matching import filters_of, handler_key, has_all, hooks
from aqworker.worker.pool.log_relay.record_copies import Formatted, RecordCopy, Relayed
from aqworker.worker.pool.protocol import LoggerState, LogNote, OutputSetup

_WRITERS = (logging.StreamHandler, QueueHandler, MemoryHandler)
_UNTOUCHED = LoggerState()


class LogSender:
    """Takes over a child's logging. Make it before the app is imported, which may log too."""

    def __init__(
        self,
        setup: OutputSetup,
        send: Callable[[LogNote], None],
        uninterrupted: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._setup = setup
        self._send = send
        self.uninterrupted = uninterrupted
        """Holds back a soft time limit, which a handler would catch and take for its own fault."""
        self._pid = os.getpid()
        self._is_importing = True
        self._keys: dict[logging.Handler, str] = {}
        """The keys of the shared handlers, which stay the same even if a task adjusts one."""
        self._stand_in = logging.StreamHandler()
        """It stands for the handlers that only the worker has, and writes only in a task's fork."""
        self._stand_in.setFormatter(logs.TextFormatter())
        self._own_log = OwnLog(self._stand_in, setup.replaces_console)
        logs.print_by_line(setup.encoding, setup.errors)
        if setup.captures_warnings:
            logs.capture_warnings()
        _never_empty(setup.files)
        log_routing.take_over(self)

    def mirror_worker(self) -> None:
        """After the import, repeat whatever the worker has done to its loggers since its own."""
        logging.disable(self._setup.disabled_up_to)
        for name, state in self._setup.loggers.items():
            if state != _UNTOUCHED or name in logging.root.manager.loggerDict or name == "root":
                logger = logging.getLogger(name)
                logger.setLevel(state.level)
                logger.propagate, logger.disabled = state.propagate, state.disabled
        for logger in all_loggers():
            keys = {each: handler_key(each) for each in logger.handlers}
            shared = {each: key for each, key in keys.items() if key in self._setup.handlers}
            logger.handlers = list(shared)
            self._keys |= shared
        logging.root.addHandler(self._stand_in)
        self._is_importing = False

    def handlers(self, logger: logging.Logger, level: int) -> list[logging.Handler]:
        """Return the one handler that passes this logger's record on."""
        if os.getpid() != self._pid:  # a fork cannot use the connection to the worker
            return self._own_log.handlers(logger, level)
        return [_Relay(self, logger)]  # type: ignore[list-item]

    def relay(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        """Do each handler's share of the work on a record, and send the rest to the worker."""
        handlers, filters = self._own_log.handlers(logger, record.levelno), filters_of(logger)
        is_filtered = has_all(filters, self._in_worker(logger).filters)
        handled: dict[str, list[Formatted | None]] = {}
        has_own_handler = False
        for handler in handlers:
            if handler is self._stand_in:
                continue
            key = self._keys.get(handler) or handler_key(handler)
            if key not in self._setup.handlers:
                if not self._is_importing:  # or it is one that the worker has since changed
                    has_own_handler = True
                    handled.setdefault(key, []).append(_run(handler, record))
            elif is_filtered:
                share = _format if isinstance(handler, _WRITERS) else _run
                handled.setdefault(key, []).append(share(handler, record))
        try:
            job = running_job.get()
            relayed = Relayed(
                RecordCopy.of(record),
                job.id if job else None,
                handled,
                filters,
                hooks(),
                has_own_level=not self._is_importing and self._has_own_level(logger),
                is_diverted=has_own_handler and self._stand_in not in usual_handlers(logger),
                skips_own_log=has_own_handler and self._stand_in not in handlers,
            )
            self._send(LogNote(pickle.dumps(relayed)))
        except Exception:
            self._stand_in.handleError(record)

    def _in_worker(self, logger: logging.Logger) -> LoggerState:
        return self._setup.loggers.get(logger.name, _UNTOUCHED)

    def _has_own_level(self, logger: logging.Logger) -> bool:
        while not logger.level and logger.parent:
            logger = logger.parent
        return logger.level != self._in_worker(logger).level


class _Relay:
    """As much of a handler as `Logger.callHandlers` needs. A real one is costly to make."""

    level = logging.NOTSET

    def __init__(self, sender: LogSender, logger: logging.Logger) -> None:
        self._sender = sender
        self._logger = logger

    def handle(self, record: logging.LogRecord) -> None:
        with self._sender.uninterrupted():
            self._sender.relay(self._logger, record)


def _run(handler: logging.Handler, record: logging.LogRecord) -> Formatted | None:
    if record.levelno >= handler.level:
        handler.handle(record)
    return None


def _format(handler: logging.Handler, record: logging.LogRecord) -> Formatted | None:
    if record.levelno < handler.level or not (passed := handler.filter(record)):
        return None
    try:
        if isinstance(passed, logging.LogRecord) and passed is not record:  # since Python 3.12
            return Formatted(handler.format(passed), RecordCopy.of(passed))
        return Formatted(handler.format(record), None)
    except Exception:
        handler.handleError(record)
        return None


def _never_empty(paths: Collection[str]) -> None:
    """A handler with `mode="w"` empties its file as it is made, so only its class can stop that."""
    usual_open = logging.FileHandler._open

    def open_to_append(handler: logging.FileHandler) -> Any:
        if handler.baseFilename in paths:
            handler.mode = "a"
        return usual_open(handler)

    logging.FileHandler._open = open_to_append  # type: ignore[method-assign, assignment]
