"""What a callable is, be it a function, a bound method, a partial or an object."""

import functools
import inspect
import sys
from collections.abc import Callable

from aqworker.config.origins import Origin, importable_name

AnyCallable = Callable[..., object]


def is_async(function: AnyCallable) -> bool:
    """Only the outermost callable counts, because a wrapper may change what it wraps."""
    return _is(inspect.iscoroutinefunction, function)


def is_generator(function: AnyCallable) -> bool:
    return _is(inspect.isgeneratorfunction, function)


def is_async_generator(function: AnyCallable) -> bool:
    return _is(inspect.isasyncgenfunction, function)


def module_of(function: AnyCallable) -> str | None:
    """None for a partial or an object, which has no name of its own in any module."""
    return getattr(function, "__module__", None) if hasattr(function, "__name__") else None


def default_name(function: AnyCallable) -> str | None:
    module = module_of(function)
    return module and f"{importable_name(module)}.{function.__name__}"


def describe(function: AnyCallable) -> str:
    """Name a callable without `repr`, which may show the secrets that are bound to it."""
    if module := module_of(function):
        return f"{importable_name(module)}.{getattr(function, '__qualname__', function.__name__)}"
    if isinstance(function, functools.partial):
        return f"partial({describe(function.func)})"
    return getattr(function, "__qualname__", None) or f"{describe(type(function))}()"


def modules_for(function: AnyCallable, *origins: Origin | None) -> list[str]:
    """Return what another process must import to repeat a declaration."""
    modules = [
        module_of(function),
        *(each.module for each in origins if each and each.is_importable),
    ]
    return [each for each in dict.fromkeys(modules) if each and each in sys.modules]


def may_replace(new: AnyCallable, origin: Origin, old: AnyCallable, old_origin: Origin) -> bool:
    """Whether a second declaration of a name is the first one again, or its reloaded version."""
    if new is old or (inspect.ismethod(new) and new == old):
        return True
    if not origin.is_importable:  # at a prompt, only a def that is typed again is a new version
        is_def = inspect.isfunction(new) and "<" not in new.__qualname__
        return is_def and describe(new) == describe(old) and origin.repeats(old_origin)
    return origin.repeats(old_origin)


def _is(kind: Callable[[object], bool], function: AnyCallable) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return kind(function) or kind(type(function).__call__)
