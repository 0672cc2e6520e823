"""`aqworker shell`."""

import ast
import code
import contextlib
import importlib.util
import inspect
import sys
from types import CodeType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aqworker.cli.app_source import AppSource
from aqworker.errors import ImproperlyConfigured, InvalidArgument
from aqworker.tasks import Task

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal


def shell(
    source: AppSource,
    ipython: Annotated[bool, typer.Option("--ipython", help="Use IPython.")] = False,
    python: Annotated[bool, typer.Option("--python", help="Use the plain prompt.")] = False,
    without_tasks: Annotated[
        bool, typer.Option("--without-tasks", help="Put only `app` in scope.")
    ] = False,
) -> None:
    """Open a Python prompt with `app`, its tasks and top-level await. IPython if it is there."""
    from anyio.from_thread import start_blocking_portal

    installed = importlib.util.find_spec("IPython") is not None
    if ipython and python:
        raise InvalidArgument("give either --ipython or --python")
    if ipython and not installed:
        raise ImproperlyConfigured("IPython is not installed. Run: pip install ipython")
    app = source.load()
    tasks = {} if without_tasks else app.tasks
    scope = {_variable(task): task for task in reversed(list(tasks.values()))} | {"app": app}
    # The loop has a thread of its own, so that connections stay alive while the prompt waits.
    with start_blocking_portal() as portal:
        try:
            (_run_ipython if installed and not python else _run_python)(scope, portal)
        finally:
            portal.call(app.close)


def _wait_for(portal: "BlockingPortal", coroutine: Any) -> Any:
    future = portal.start_task_soon(lambda: coroutine)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


def _variable(task: Task[..., Any]) -> str:
    return getattr(task.function, "__name__", task.name.rpartition(".")[2])


def _run_ipython(scope: dict[str, Any], portal: "BlockingPortal") -> None:
    terminal = importlib.import_module("IPython.terminal.ipapp").TerminalIPythonApp.instance(
        user_ns=scope
    )
    terminal.initialize(argv=[])
    terminal.shell.loop_runner = lambda coroutine: _wait_for(portal, coroutine)
    terminal.start()


def _run_python(scope: dict[str, Any], portal: "BlockingPortal") -> None:
    class Console(code.InteractiveConsole):
        def runcode(self, compiled: CodeType) -> None:
            try:
                value = eval(compiled, scope)
                if compiled.co_flags & inspect.CO_COROUTINE:
                    _wait_for(portal, value)
            except (Exception, KeyboardInterrupt):
                self.showtraceback()

    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")
    console = Console(scope)
    console.compile.compiler.flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    console.interact(banner=f"{scope['app']!r}. In scope: {', '.join(scope)}", exitmsg="")
