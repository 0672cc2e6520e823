"""`aqworker multi`: several workers in the background, known by their pid files."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from aqworker.cli.app_source import AppSource
from aqworker.cli.multi_nodes import NodePlan, plan_nodes
from aqworker.cli.output import say
from aqworker.config import names
from aqworker.config.urls import parse_url
from aqworker.errors import ImproperlyConfigured, InvalidArgument


def multi(
    source: AppSource,
    context: typer.Context,
    words: Annotated[list[str] | None, typer.Argument(metavar="ACTION NODES [OPTION]...")] = None,
) -> None:
    """Start, stop, stopwait, restart, kill, show or names: several workers at once.

    NODES is a count or names. Options go to each worker's `run`, and `-c:1 4` to node 1 alone.
    The pid and log files are %n.pid and %n%I.log, unless --pidfile and --logfile say otherwise.
    """
    if not words or words[0] in ("-h", "--help"):
        say(context.get_help())
        raise typer.Exit(0 if words else 2)
    if (action := _ACTIONS.get(words[0].lower())) is None:
        hint = names.suggestion(words[0], _ACTIONS) or f" Use {', '.join(_ACTIONS)}."
        raise InvalidArgument(f"multi has no action {words[0]!r}.{hint}")
    root: Any = context.find_root().command
    nodes = plan_nodes([*words[1:], *source.as_options()], root.commands["run"].params)
    action([node._replace(program_words=source.program_words) for node in nodes])


def _command(node: NodePlan) -> list[str]:
    """Start a node through this same program, such as `aqworker` or an app's own `main()`."""
    from aqworker.cli.daemon import own_command

    program = own_command()[: len(sys.orig_argv) - len(sys.argv) + 1]
    return [*program, *node.program_words, "run", *node.options, "--detach"]


def _start(nodes: Sequence[NodePlan]) -> None:
    launches = {
        node.name: subprocess.Popen(_command(node), stdin=subprocess.DEVNULL)
        for node in nodes
        if node.pid() is None
    }
    failures = []
    for node in nodes:
        if node.name not in launches:
            say(f"{node.name}: already running as process {node.pid()}")
        elif status := launches[node.name].wait():
            say(f"{node.name}: failed to start")
            failures.append(status)
        else:
            say(f"{node.name}: started as process {node.pid()}")
    if failures:
        raise typer.Exit(failures[0])


def _signal(nodes: Sequence[NodePlan], signum: signal.Signals, wait: bool) -> None:
    from aqworker.cli.daemon import is_running

    pids = {node.name: node.pid() for node in nodes}
    for name, pid in pids.items():
        try:
            with contextlib.suppress(ProcessLookupError):
                if pid is not None:
                    os.kill(pid, signum)
        except PermissionError:
            raise ImproperlyConfigured(
                f"{name} is process {pid}, which is another user's"
            ) from None
        say(f"{name}: {'not running' if pid is None else f'sent {signum.name} to process {pid}'}")
    for node in nodes:
        if wait and (pid := pids[node.name]) is not None:
            while is_running(pid):
                time.sleep(0.02)
            if node.pid() is None:  # a killed worker leaves its file
                node.pidfile.unlink(missing_ok=True)
            say(f"{node.name}: stopped")


def _restart(nodes: Sequence[NodePlan]) -> None:
    for node in nodes:  # check all before stopping any
        if status := subprocess.call([*_command(node)[:-1], "--check"], stdin=subprocess.DEVNULL):
            say(f"{node.name}: could not start again, so nothing was stopped")
            raise typer.Exit(status)
    for node in nodes:  # one at a time, so that the others go on working
        _signal([node], signal.SIGTERM, wait=True)
        _start([node])


def _show(nodes: Sequence[NodePlan]) -> None:
    for node in nodes:
        say(shlex.join(map(_masked, _command(node))))


def _masked(word: str) -> str:
    if match := re.fullmatch(r"(--(?:broker|store)=)(.*)", word, re.DOTALL):
        try:
            return f"{match[1]}{parse_url(match[2])}"
        except ValueError:
            return f"{match[1]}***"
    return word


_ACTIONS: dict[str, Callable[[Sequence[NodePlan]], None]] = {
    "start": _start,
    "stop": lambda nodes: _signal(nodes, signal.SIGTERM, wait=False),
    "stopwait": lambda nodes: _signal(nodes, signal.SIGTERM, wait=True),
    "restart": _restart,
    "kill": lambda nodes: _signal(nodes, signal.SIGKILL, wait=True),
    "show": _show,
    "names": lambda nodes: say("\n".join(node.name for node in nodes)),
}
