"""The options that say which app and which broker a command is about."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, cast

import typer

import aqworker
from aqworker.app import App
from aqworker.config import environment
from aqworker.errors import AqworkerError, ImproperlyConfigured

_PANEL = "App and broker"


@dataclass
class _Flags:
    app: Annotated[
        str | None,
        typer.Option(
            "-A",
            "--app",
            metavar="MODULE[:ATTR]",
            help="The module with the App, or MODULE:FACTORY. Also read from AQWORKER_APP.",
            rich_help_panel=_PANEL,
        ),
    ] = None
    broker: Annotated[
        str | None,
        typer.Option("-b", "--broker", metavar="URL", help="The broker.", rich_help_panel=_PANEL),
    ] = None
    store: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The store for results.", rich_help_panel=_PANEL),
    ] = None


@dataclass
class AppSource(_Flags):
    """Where a command gets its app: from -A, from AQWORKER_APP, or from `app.main()`."""

    instance: App | None = None
    """The app whose `main()` was called."""
    host: str | None = None
    """The module to take for -A, when another program has the command line as a sub-command."""
    program_words: Sequence[str] = ()
    """What leads from that program's name to the command line."""
    runs_tasks: bool = False

    @property
    def app_spec(self) -> str | None:
        if self.host and self.app not in (None, self.host):
            raise ImproperlyConfigured(f"leave out -A: here the app comes from {self.host}")
        inherited = None if self.instance else self.host or environment.variable("APP")
        return self.app or inherited or None

    @property
    def has_app(self) -> bool:
        return bool(self.app_spec or self.instance)

    @property
    def modules(self) -> list[str]:
        return [self.module_name] if self.app_spec else []

    def as_options(self) -> list[str]:
        values = {field.name: getattr(self, field.name) for field in fields(_Flags)}
        return [f"--{name}={value}" for name, value in values.items() if value is not None]

    @property
    def module_name(self) -> str:
        """The module that -A names. A path such as pkg/tasks.py, from tab completion, works too."""
        path = (self.app_spec or "").partition(":")[0].strip()
        name = ".".join(Path(path.removesuffix(".py")).parts)
        if not name or name.startswith((".", "/")):
            raise ImproperlyConfigured(
                f"-A takes a module's name, such as shop.tasks, and {path!r} is not one"
            )
        return name

    def load(self) -> App:
        """Return the named app with the flags applied, or without -A an app that has no tasks."""
        attribute = (self.app_spec or "").partition(":")[2].strip()
        servers = ("BROKER", "STORE", "OUTBOX")
        if any(f"AQWORKER_{each}_CREDENTIALS" in os.environ for each in servers):
            allow_local_imports()  # the provider's module may be beside the app's
        if self.app_spec:
            app = _find_app(self.module_name, attribute, self.runs_tasks)
        else:
            app = self.instance or App()
        for module in app.conf.imports:
            import_user_module(module)
        urls = {"broker_url": self.broker, "store_url": self.store}
        app.conf.update(**{name: url for name, url in urls.items() if url is not None})
        return app


def with_app_options(command: Callable[..., None], add_flags: bool = True) -> Callable[..., None]:
    """Add -A, -b and --store to a command, and pass them as its first argument, an AppSource.

    Every level of the command tree has them, so they work before and after a sub-command's name.
    """

    @functools.wraps(command)
    def wrapper(context: typer.Context, **options: Any) -> None:
        source = context.ensure_object(AppSource)
        for field in fields(_Flags):
            if (value := options.pop(field.name, None)) is not None:
                setattr(source, field.name, value)
        command(source, **options, **({"context": context} if "context" in declared else {}))

    declared = inspect.signature(command).parameters
    own = [each for each in list(declared.values())[1:] if each.name != "context"]
    shared = inspect.signature(_Flags).parameters.values() if add_flags else ()
    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (context, *own, *shared)]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def allow_local_imports() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))


def import_user_module(name: str) -> ModuleType:
    """Import from the working directory too."""
    allow_local_imports()
    with in_one_line(f"cannot import {name!r}", name):
        return importlib.import_module(name)


@contextlib.contextmanager
def in_one_line(what: str, module: str) -> Iterator[None]:
    """Turn a failure of the user's code into a message that says where it was."""
    try:
        yield
    except AqworkerError as error:
        raise ImproperlyConfigured(f"{what}: {error}") from None
    except SystemExit as error:
        raise ImproperlyConfigured(
            f"{what}: it exits with {error.code!r}. If it reads the command line, "
            'put that part under `if __name__ == "__main__":`'
        ) from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            cause = f"there is no such module in {Path.cwd()} or on Python's path"
        else:
            cause = f"{type(error).__name__}: {error}"
            frames = traceback.extract_tb(error.__traceback__)
            own = [each for each in frames if _is_users(each.filename)]
            if own and not isinstance(error, SyntaxError):
                cause += f" ({own[-1].filename}, line {own[-1].lineno})"
        raise ImproperlyConfigured(f"{what}: {cause}") from None


def _is_users(file: str) -> bool:
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), *aqworker.__path__)
    return not file.startswith(("<", *libraries))


def _find_app(name: str, attribute: str, runs_tasks: bool) -> App:
    """A module whose app needs a framework to be set up first defines `__aqworker_app__`."""
    members = vars(import_user_module(name))
    if attribute in ("", "app") and (load := members.get("__aqworker_app__")):
        return cast(App, load(runs_tasks=runs_tasks))
    apps = {key: value for key, value in members.items() if isinstance(value, App)}
    if (attribute or "app") in apps:
        return apps[attribute or "app"]
    if not attribute and len(set(apps.values())) == 1:
        return apps.popitem()[1]
    function, _, arguments = attribute.partition("(")
    if inspect.isroutine(members.get(function)):
        if arguments.strip() not in ("", ")"):
            raise ImproperlyConfigured(f"-A calls {function} with no arguments. Give it defaults")
        with in_one_line(f"cannot call {name}:{function}", name):
            return App._from_factory(f"{name}:{function}")
    wanted = f"App or function named {attribute!r}" if attribute else "single App"
    hint = f" Use -A {' or '.join(f'{name}:{key}' for key in apps)}" if apps else ""
    if not (apps or attribute):
        hint = f" If a function makes it, name that, as in -A {name}:create_app"
    raise ImproperlyConfigured(f"the module {name!r} has no {wanted}.{hint}")
