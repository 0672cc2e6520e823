"""The command tree, and how errors reach the user."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from aqworker.cli import dead, jobs, queues, run
from aqworker.cli.output import say, warn
from aqworker.cli.target import Target, with_target
from aqworker.errors import (
    AqworkerError,
    BrokerUnavailable,
    EnqueueFailed,
    ImproperlyConfigured,
    InvalidArgument,
    JobExists,
)

EXIT_ERROR = 1
EXIT_USAGE = 2
EXIT_UNAVAILABLE = 69


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"aqworker {version('aqworker')}")
        raise typer.Exit


def _root(
    target: Target,
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """An asyncio-native task queue for Redis Streams, RabbitMQ and SQLite."""


def _group() -> typer.Typer:
    return typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # they would show locals, and so passwords
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def build() -> typer.Typer:
    cli = _group()
    cli.callback()(with_target(_root))
    for command in (run.run, jobs.call, jobs.result, queues.queues, queues.purge):
        cli.command()(with_target(command))
    cli.command("worker", hidden=True)(with_target(run.run))

    letters = _group()
    letters.callback()(with_target(dead.dead))
    letters.command("list")(with_target(dead.list_letters))
    for sub_command in (dead.show, dead.replay, dead.discard):
        letters.command()(with_target(sub_command))
    cli.add_typer(letters, name="dead")
    return cli


def main() -> None:
    try:
        build()(prog_name="aqworker")
    except (AqworkerError, TimeoutError) as error:
        warn(f"Error: {error}")
        sys.exit(_exit_status(error))


def _exit_status(error: Exception) -> int:
    if isinstance(error, ImproperlyConfigured | InvalidArgument):
        return EXIT_USAGE
    if isinstance(error, BrokerUnavailable | EnqueueFailed) and not isinstance(error, JobExists):
        return EXIT_UNAVAILABLE
    return EXIT_ERROR
