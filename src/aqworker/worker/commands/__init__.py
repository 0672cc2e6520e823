"""The built-in commands."""

from aqworker.app import App
from aqworker.control.commands import Command
from aqworker.errors import ImproperlyConfigured
from aqworker.worker.commands.control import control
from aqworker.worker.commands.inspection import inspection

BUILT_IN = control.commands | inspection.commands


def all_commands(app: App) -> dict[str, Command]:
    for name in app.commands.keys() & BUILT_IN.keys():
        raise ImproperlyConfigured(f"{name} is a built-in command. Give yours another name")
    return BUILT_IN | app.commands
