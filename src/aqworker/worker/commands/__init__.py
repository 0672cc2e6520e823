"""The built-in commands. Each gets the one part of the worker that its first parameter names."""

from collections.abc import Callable

from aqworker.app import App
from aqworker.control.commands import Command, WorkerHandle
from aqworker.errors import ImproperlyConfigured
from aqworker.worker.commands.control import control
from aqworker.worker.commands.held_jobs import held_jobs
from aqworker.worker.commands.inspection import inspection

BUILT_IN = control.commands | inspection.commands | held_jobs.commands


def all_commands(app: App) -> dict[str, Command]:
    for name in app.commands.keys() & BUILT_IN.keys():
        raise ImproperlyConfigured(f"{name} is a built-in command. Give yours another name")
    return BUILT_IN | app.commands


def first_arguments(handle: WorkerHandle, *parts: object) -> Callable[[Command], object]:
    """Match the built-in commands with parts, by annotation. An app's own commands get `handle`."""
    by_type = {kind: part for part in (handle, *parts) for kind in type(part).__mro__}
    given = {
        command: by_type[next(iter(command.function.__annotations__.values()))]
        for command in BUILT_IN.values()
    }
    return lambda command: given.get(command, handle)
