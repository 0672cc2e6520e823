"""Recognising the same handler, filter or hook in two processes that each made their own."""

import logging

Names = tuple[str, ...]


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
        *filters_of(handler),
    )
    return "|".join(map(str, traits))


def filters_of(filterer: logging.Filterer) -> Names:
    """Name the filters of a logger or a handler, in order."""
    return tuple(map(name_of, filterer.filters))


def has_all(childs: Names, workers: Names) -> bool:
    """Return whether a child has each of the worker's filters. Two of one class count as two."""
    return childs[: len(workers)] == workers


def hooks() -> Names:
    """Name what sees the records of every logger. Sentry patches `callHandlers`."""
    return name_of(logging.getLogRecordFactory()), name_of(logging.Logger.callHandlers)


def name_of(thing: object) -> str:
    """Name a function, or an object's class. The module is left out: `__main__` has two names."""
    name = getattr(thing, "__qualname__", type(thing).__qualname__)
    code = getattr(thing, "__code__", None)
    return f"{name}:{code.co_firstlineno}" if code else str(name)  # which tells lambdas apart
