"""The worker's side: it writes what a child has formatted, and runs the handlers that it lacks."""

import contextvars
import logging
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from logging.handlers import BaseRotatingHandler

from aqworker.context import CurrentJob, running_job
from aqworker.worker.observe import log_routing
from aqworker.worker.observe.log_routing import all_loggers, usual_handlers, with_handlers
from aqworker.worker.pool.log_relay.matching import handler_key, name_of
from aqworker.worker.pool.log_relay.parcels import Logged, RotatingLine
from aqworker.worker.pool.protocol import LoggerState, LogNote, OutputSetup

_MAX_ADOPTED = 64
_adopted: dict[str, BaseRotatingHandler] = {}
"""By path, the rotating handlers that only children had. A handler remembers when to rotate."""
_NOBODY: list[logging.Handler] = [logging.NullHandler()]


def describe_output() -> OutputSetup:
    """Describe this process's logging and printing as they are now, for a new child."""
    loggers, own = all_loggers(), log_routing.own_log()
    handlers = {each for logger in loggers for each in logger.handlers}
    return OutputSetup(
        loggers={
            each.name: LoggerState(each.level, bool(each.propagate), bool(each.disabled))
            for each in loggers
        },
        disabled_up_to=logging.root.manager.disable,
        handlers={handler_key(each) for each in handlers if not own or each is not own.handler},
        files={each.baseFilename for each in _file_handlers()},
        replaces_console=own is not None and own.replaces_console,
        captures_warnings=getattr(warnings.showwarning, "__module__", None) == "logging",
        encoding=getattr(sys.__stdout__, "encoding", None),
        errors=getattr(sys.__stdout__, "errors", None),
    )


def receive(note: LogNote, index: int, jobs: Mapping[str, CurrentJob]) -> None:
    """Finish what the child with this index has logged. `jobs` are those that it is running."""
    try:
        parcel: Logged | RotatingLine = pickle.loads(note.parcel)  # from our own child
        if isinstance(parcel, RotatingLine):
            _append(parcel)
        else:
            context = contextvars.copy_context()
            context.run(running_job.set, jobs.get(parcel.job_id or ""))
            context.run(_handle, parcel, index)
    except Exception:  # a broken filter must not cost the connection to the child
        traceback.print_exc()


def _handle(parcel: Logged, index: int) -> None:
    factory = logging.getLogRecordFactory()
    if name_of(factory) in parcel.hooks:
        factory = logging.LogRecord
    record = parcel.record.fill(factory("", 0, "", 0, "", (), None))
    vars(record)["pool_index"] = index
    logger = logging.getLogger(record.name)
    if not (parcel.has_own_level or logger.isEnabledFor(record.levelno)):
        return
    texts = parcel.texts
    if unseen := [each for each in logger.filters if name_of(each) not in parcel.hooks]:
        filterer = logging.Filterer()
        filterer.filters = unseen
        if not (passed := filterer.filter(record)):
            return
        record = passed if isinstance(passed, logging.LogRecord) else record
        # These filters may have taken a secret out, which the child's text would still hold.
        texts = {key: each for key, each in texts.items() if not any(each)}
    for handler in _handlers(logger, record.levelno):
        if waiting := texts.get(handler_key(handler)):
            if (text := waiting.pop(0)) is not None:
                _write(handler, handler.emit, record, text)
        elif record.levelno >= handler.level and not _is_displaced(handler, parcel):
            handler.handle(record)
    if name_of(logging.Logger.callHandlers) not in parcel.hooks:
        with_handlers(logger, _NOBODY).callHandlers(record)


def _handlers(logger: logging.Logger, level: int) -> list[logging.Handler]:
    if own := log_routing.own_log():
        return own.handlers(logger, level)
    return usual_handlers(logger) or ([logging.lastResort] if logging.lastResort else [])


def _is_displaced(handler: logging.Handler, parcel: Logged) -> bool:
    """Whether a handler that a task has added in the child has done this one's work."""
    own = log_routing.own_log()
    if own and own.replaces_console and handler is own.handler:
        return False
    return parcel.is_diverted or (parcel.is_printed and log_routing.is_console(handler))


def _write(
    handler: logging.Handler,
    emit: Callable[[logging.LogRecord], None],
    record: logging.LogRecord,
    text: str,
) -> None:
    """Emit a record as this text. The handler's lock keeps other threads from seeing the swap."""
    handler.acquire()
    try:
        vars(handler)["format"] = lambda _: text
        emit(record)
    finally:
        del vars(handler)["format"]
        handler.release()


def _append(line: RotatingLine) -> None:
    path = line.state["baseFilename"]
    rotating = (each for each in _file_handlers() if isinstance(each, BaseRotatingHandler))
    handler = _adopted.get(path) or next((h for h in rotating if h.baseFilename == path), None)
    if handler is None:
        if len(_adopted) >= _MAX_ADOPTED:
            _adopted.pop(next(iter(_adopted))).close()
        _adopted[path] = handler = object.__new__(line.kind)
        logging.Handler.__init__(handler)
        vars(handler).update(line.state, stream=None, mode="a")
    record = logging.LogRecord("", 0, "", 0, line.text, (), None)
    _write(handler, lambda record: BaseRotatingHandler.emit(handler, record), record, line.text)


def _file_handlers() -> list[logging.FileHandler]:
    """Those behind a queue are on no logger, and `dictConfig` empties the list of all handlers."""
    listed = [reference() for reference in vars(logging)["_handlerList"]]
    attached = [each for logger in all_loggers() for each in logger.handlers]
    return [each for each in (*attached, *listed) if isinstance(each, logging.FileHandler)]
