"""The command tree, and how errors reach the user."""

import gc
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from aqworker.app import App
from aqworker.cli import (
    beat,
    dead,
    history,
    jobs,
    migrate,
    monitoring,
    multi,
    queues,
    remote,
    run,
    shell,
)
from aqworker.cli.app_source import AppSource, with_app_options
from aqworker.cli.options import split_short_options
from aqworker.cli.output import EXIT_ERROR, EXIT_UNAVAILABLE, EXIT_USAGE, say, warn
from aqworker.errors import (
    AqworkerError,
    BrokerUnavailable,
    EnqueueFailed,
    ImproperlyConfigured,
    InvalidArgument,
    JobExists,
)
from aqworker.runtime import green, nesting, startup

_SERVICES = ("run", "worker", "beat", "dashboard", "events")


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"aqworker {version('aqworker')}")
        raise typer.Exit


def _root(
    source: AppSource,
    context: typer.Context,
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """An asyncio-native task queue for Redis Streams, RabbitMQ, PostgreSQL and SQLite."""
    gc.freeze()  # or collecting the imported modules at exit takes a fifth of a short command
    source.runs_tasks = context.invoked_subcommand in ("run", "worker")
    if context.invoked_subcommand in _SERVICES:
        from aqworker.cli.orphans import leave_to_init

        leave_to_init()


def _group() -> typer.Typer:
    return typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # they show local variables, such as passwords
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def build() -> typer.Typer:
    """Return the tree of commands."""
    cli = _group()
    cli.callback()(with_app_options(_root))
    for command in (
        run.run,
        jobs.call,
        jobs.result,
        jobs.signal,
        history.jobs,
        queues.queues,
        queues.pause,
        queues.resume,
        queues.purge,
        remote.status,
        monitoring.events,
        monitoring.dashboard,
        beat.beat,
        beat.schedules,
        migrate.migrate,
        shell.shell,
    ):
        cli.command()(with_app_options(command))
    cli.command("worker", hidden=True)(with_app_options(run.run))
    # These commands parse their own arguments, and print their own help.
    raw = {"ignore_unknown_options": True, "help_option_names": []}
    inspect = remote.remote("inspect", "Ask workers something, such as `active` or `stats`.")
    control = remote.remote("control", "Tell workers something, such as `revoke ID` or `shutdown`.")
    cli.command("inspect", context_settings=raw)(with_app_options(inspect))
    cli.command("control", context_settings=raw)(with_app_options(control))
    cli.command(context_settings=raw)(with_app_options(multi.multi, add_flags=False))

    letters = _group()
    letters.callback()(with_app_options(dead.dead))
    letters.command("list")(with_app_options(dead.list_letters))
    for sub_command in (dead.groups, dead.show, dead.replay, dead.discard):
        letters.command()(with_app_options(sub_command))
    cli.add_typer(letters, name="dead")
    return cli


def main(app: App | None = None) -> None:
    """Run the command line, for `app` or else for the app that -A names."""
    execute(AppSource(instance=app), sys.argv[1:], None if app else "aqworker")


def execute(source: AppSource, words: list[str], program: str | None) -> None:
    """Run the command that `words` spell, and exit. `program` is its name in the help."""
    startup.remember()
    green.decline_patches()
    nesting.prepare_for_nest_asyncio()
    try:
        build()(split_short_options(words), prog_name=program, obj=source)
    except (AqworkerError, TimeoutError) as error:
        warn(f"Error: {error}")
        sys.exit(_exit_status(error))


def _exit_status(error: Exception) -> int:
    if isinstance(error, ImproperlyConfigured | InvalidArgument):
        return EXIT_USAGE
    if isinstance(error, BrokerUnavailable | EnqueueFailed) and not isinstance(error, JobExists):
        return EXIT_UNAVAILABLE
    return EXIT_ERROR
