"""The worker's side: it writes what a child has formatted, and runs the handlers that it lacks."""

import contextvars
import logging
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable

from aqworker.context import CurrentJob, running_job
from aqworker.worker.observe import log_routing
from aqworker.worker.observe.log_routing import all_loggers, usual_handlers, with_handlers
from aqworker.worker.pool.log_relay.matching import filters_of, handler_key, has_all, name_of
from aqworker.worker.pool.log_relay.record_copies import Formatted, Relayed
from aqworker.worker.pool.protocol import LoggerState, LogNote, OutputSetup

_NOBODY: list[logging.Handler] = [logging.NullHandler()]


def describe_output() -> OutputSetup:
    """Describe this process's logging and printing as they are now, for a new child."""
    loggers, own = all_loggers(), log_routing.own_log()
    attached = {each for logger in loggers for each in logger.handlers}
    # A handler behind a queue is on no logger, and `dictConfig` empties the list of all handlers.
    everywhere = attached | {reference() for reference in vars(logging)["_handlerList"]}
    return OutputSetup(
        loggers={
            each.name: LoggerState(
                each.level, bool(each.propagate), bool(each.disabled), filters_of(each)
            )
            for each in loggers
        },
        disabled_up_to=logging.root.manager.disable,
        handlers={handler_key(each) for each in attached if not own or each is not own.handler},
        files={each.baseFilename for each in everywhere if isinstance(each, logging.FileHandler)},
        replaces_console=own is not None and own.replaces_console,
        captures_warnings=getattr(warnings.showwarning, "__module__", None) == "logging",
        encoding=getattr(sys.__stdout__, "encoding", None),
        errors=getattr(sys.__stdout__, "errors", None),
    )


def receive(note: LogNote, index: int, find_job: Callable[[str], CurrentJob | None]) -> None:
    """Finish what the child with this index has logged. `find_job` knows what it is running."""
    try:
        relayed: Relayed = pickle.loads(note.pickled)  # from our own child
        context = contextvars.copy_context()
        context.run(running_job.set, find_job(relayed.job_id or ""))
        context.run(_handle, relayed, index)
    except Exception:  # a broken filter must not cost the connection to the child
        traceback.print_exc()


def _handle(relayed: Relayed, index: int) -> None:
    record, handled = relayed.record.fill(_blank_record(relayed)), relayed.handled
    vars(record)["pool_index"] = index
    logger = logging.getLogger(record.name)
    if not (relayed.has_own_level or logger.isEnabledFor(record.levelno)):
        return
    if not has_all(relayed.filters, filters_of(logger)):
        if not (passed := logger.filter(record)):
            return
        record = passed if isinstance(passed, logging.LogRecord) else record
        # The child's text may hold what these filters have taken out.
        handled = {key: each for key, each in handled.items() if not any(each)}
    handlers, own = _handlers(logger, record.levelno)
    for handler in handlers:
        is_displaced = relayed.skips_own_log if handler is own else relayed.is_diverted
        if from_child := handled.get(handler_key(handler)):
            if formatted := from_child.pop(0):
                _write(handler, record, formatted)
        elif record.levelno >= handler.level and not is_displaced:
            handler.handle(record)
    if name_of(logging.Logger.callHandlers) not in relayed.hooks:  # a reporter that the child lacks
        with_handlers(logger, _NOBODY).callHandlers(record)


def _blank_record(relayed: Relayed) -> logging.LogRecord:
    factory = logging.getLogRecordFactory()
    if name_of(factory) in relayed.hooks:  # it has had its turn in the child
        factory = logging.LogRecord
    return factory("", 0, "", 0, "", (), None)


def _handlers(logger: logging.Logger, level: int) -> tuple[list[logging.Handler], object]:
    """Return a record's handlers, and the one that is not the app's."""
    if own := log_routing.own_log():
        return own.handlers(logger, level), own.handler
    last = logging.lastResort
    return usual_handlers(logger) or ([last] if last else []), last


def _write(handler: logging.Handler, record: logging.LogRecord, formatted: Formatted) -> None:
    """Emit the child's text. The handler's lock keeps other threads from seeing the swap."""
    if formatted.replacement:
        record = formatted.replacement.fill(logging.LogRecord("", 0, "", 0, "", (), None))
    handler.acquire()
    try:
        vars(handler)["format"] = lambda _: formatted.text
        handler.emit(record)
    finally:
        del vars(handler)["format"]
        handler.release()
