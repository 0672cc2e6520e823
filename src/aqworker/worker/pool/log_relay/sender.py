"""The child's side: it filters and formats in the task's context, and the worker writes."""

import contextlib
import logging
import os
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from logging.handlers import BaseRotatingHandler, MemoryHandler, QueueHandler
from typing import Any

from aqworker.context import running_job
from aqworker.worker.observe import log_routing, logs
from aqworker.worker.observe.log_routing import all_loggers, is_console, usual_handlers
from aqworker.worker.pool.log_relay.matching import handler_key, hooks_of, name_of
from aqworker.worker.pool.log_relay.parcels import Logged, RecordCopy, RotatingLine
from aqworker.worker.pool.protocol import LoggerState, LogNote, OutputSetup

_WRITERS = (logging.StreamHandler, QueueHandler, MemoryHandler)
_NOT_STATE = {"stream", "lock", "formatter", "filters", "_name"}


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
        self._in_place_of_workers = logging.StreamHandler()
        """On the root it stands for the worker's handlers. It writes only in a task's fork."""
        self._in_place_of_workers.setFormatter(logs.TextFormatter())
        logs.print_by_line(setup.encoding, setup.errors)
        if setup.captures_warnings:
            logs.capture_warnings()
        self._protect_files()
        log_routing.install(self)

    def mirror_worker(self) -> None:
        """After the import, repeat whatever the worker has done to its loggers since its own."""
        logging.disable(self._setup.disabled_up_to)
        for name, state in self._setup.loggers.items():
            if state != LoggerState() or name in logging.root.manager.loggerDict or name == "root":
                logger = logging.getLogger(name)
                logger.setLevel(state.level)
                logger.propagate, logger.disabled = state.propagate, state.disabled
        for logger in all_loggers():
            keys = {each: handler_key(each) for each in logger.handlers}
            shared = {each: key for each, key in keys.items() if key in self._setup.handlers}
            logger.handlers = list(shared)
            self._keys |= shared
        logging.root.addHandler(self._in_place_of_workers)
        self._is_importing = False

    def handlers(self, logger: logging.Logger, level: int) -> list[logging.Handler]:
        """Return the one handler that passes this logger's record on."""
        if os.getpid() != self._pid:  # a fork cannot use the connection to the worker
            return log_routing.OwnLog(self._in_place_of_workers, False).handlers(logger, level)
        return [_Relay(self, logger)]  # type: ignore[list-item]

    def relay(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        """Do each handler's share of the work on a record, and send the rest to the worker."""
        handlers = usual_handlers(logger)
        texts: dict[str, list[str | None]] = {}
        own = []
        for handler in handlers:
            if handler is self._in_place_of_workers or self._is_replaced(handler):
                continue
            key, text = self._keys.get(handler) or handler_key(handler), None
            is_shared = key in self._setup.handlers
            if self._is_importing and not is_shared:
                continue
            if record.levelno >= handler.level:
                if is_shared and isinstance(handler, _WRITERS):
                    text = _text_for(handler, record)
                else:
                    handler.handle(record)
            if not is_shared and type(handler) is not logging.NullHandler:
                own.append(handler)
            texts.setdefault(key, []).append(text)
        try:
            job = running_job.get()
            parcel = Logged(
                RecordCopy.of(record),
                job.id if job else None,
                texts,
                set(map(name_of, hooks_of(logger))),
                has_own_level=not self._is_importing and self._has_own_level(logger),
                is_printed=any(is_console(each) and each.level <= record.levelno for each in own),
                is_diverted=bool(own) and self._in_place_of_workers not in handlers,
            )
            self._send(LogNote(pickle.dumps(parcel)))
        except Exception:
            self._in_place_of_workers.handleError(record)

    def _is_replaced(self, handler: logging.Handler) -> bool:
        return self._setup.replaces_console and is_console(handler)

    def _has_own_level(self, logger: logging.Logger) -> bool:
        while not logger.level and logger.parent:
            logger = logger.parent
        return logger.level != self._setup.loggers.get(logger.name, LoggerState()).level

    def _protect_files(self) -> None:
        """Patch the classes, since a handler opens its file at once and may be behind a queue."""
        usual_open, usual_emit = logging.FileHandler._open, BaseRotatingHandler.emit

        def open_without_emptying(handler: logging.FileHandler) -> Any:
            if handler.baseFilename in self._setup.files:
                handler.mode = "a"
            return usual_open(handler)

        def emit_in_worker(handler: BaseRotatingHandler, record: logging.LogRecord) -> None:
            if os.getpid() != self._pid:
                return usual_emit(handler, record)
            try:
                state = {k: v for k, v in vars(handler).items() if k not in _NOT_STATE}
                kind = next(filter(_can_pickle, type(handler).__mro__))
                state = {name: value for name, value in state.items() if _can_pickle(value)}
                self._send(LogNote(pickle.dumps(RotatingLine(kind, state, handler.format(record)))))
            except Exception:
                handler.handleError(record)

        logging.FileHandler._open = open_without_emptying  # type: ignore[method-assign, assignment]
        BaseRotatingHandler.emit = emit_in_worker  # type: ignore[method-assign, assignment]


class _Relay:
    """As much of a handler as `Logger.callHandlers` needs. A real one is costly to make."""

    level = logging.NOTSET

    def __init__(self, sender: LogSender, logger: logging.Logger) -> None:
        self._sender = sender
        self._logger = logger

    def handle(self, record: logging.LogRecord) -> None:
        with self._sender.uninterrupted():
            self._sender.relay(self._logger, record)


def _text_for(handler: logging.Handler, record: logging.LogRecord) -> str | None:
    if not (passed := handler.filter(record)):
        return None
    try:
        # Since Python 3.12 a filter may return another record.
        return handler.format(passed if isinstance(passed, logging.LogRecord) else record)
    except Exception:
        handler.handleError(record)
        return None


def _can_pickle(value: object) -> bool:
    try:
        return bool(pickle.dumps(value))
    except Exception:
        return False
