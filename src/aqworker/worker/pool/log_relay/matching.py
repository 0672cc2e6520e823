"""Recognising the same handler, filter or hook in two processes that each made their own."""

import logging
from collections.abc import Iterable


def handler_key(handler: logging.Handler) -> str:
    """Describe a handler by all that decides which lines it writes, how, and to which file."""
    formatter = handler.formatter
    traits = (
        name_of(handler),
        handler.name,
        handler.level,
        getattr(handler, "baseFilename", None),
        name_of(formatter),
        getattr(formatter, "_fmt", None),
        getattr(formatter, "datefmt", None),
        *map(name_of, handler.filters),
    )
    return "|".join(map(str, traits))


def hooks_of(logger: logging.Logger) -> Iterable[object]:
    """Return what sees a logger's records apart from handlers. Sentry patches `callHandlers`."""
    return (logging.getLogRecordFactory(), *logger.filters, logging.Logger.callHandlers)


def name_of(thing: object) -> str:
    """Name a function, or an object's class. The module is left out: `__main__` has two names."""
    return str(getattr(thing, "__qualname__", type(thing).__qualname__))
