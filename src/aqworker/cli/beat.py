"""`aqworker beat` and `aqworker schedules`."""

import asyncio
from typing import Annotated

import typer

from aqworker.app import App
from aqworker.cli.app_source import AppSource
from aqworker.cli.event_loop import run_connected, run_until_signal
from aqworker.cli.options import JsonFlag, LogLevel
from aqworker.cli.output import counted, print_json, print_table, say, warn
from aqworker.config.names import printable
from aqworker.errors import ImproperlyConfigured, InvalidArgument
from aqworker.schedules.roll_call import RollCall, call_roll, lack_warning


def beat(
    source: AppSource,
    loglevel: Annotated[
        LogLevel | None,
        typer.Option("-l", "--loglevel", case_sensitive=False, help="info logs every tick."),
    ] = None,
    logfile: Annotated[
        str | None, typer.Option("-f", "--logfile", metavar="PATH", help="Log to a file.")
    ] = None,
) -> None:
    """Send the app's schedules until stopped. Any number may run, and each tick is sent once."""
    from aqworker.worker import node
    from aqworker.worker.observe import logs

    app = _app_of(source)
    if not app.schedules:
        app._client.require_store("the app declares no schedule with app.schedule, and a saved one")
    log = logs.set_up(loglevel, app.conf.worker_log_format, logfile, node.node_name("beat@"))

    async def serve() -> None:
        async with app.scheduler():
            listed = [printable(f"  {name}: {each}") for name, each in app.schedules.items()]
            saved = " and any saved ones" if app.conf.store else ""
            title = (
                f"sending {counted(len(listed), 'declared schedule')}{saved} to {app.conf.broker}"
            )
            log.announce("\n".join([title, *listed, "ready"]))
            await asyncio.Future()

    run_until_signal(serve())


def schedules(
    source: AppSource,
    json: JsonFlag = False,
    delete: Annotated[
        str | None, typer.Option("--delete", metavar="NAME", help="Delete a saved schedule.")
    ] = None,
) -> None:
    """List the app's declared and saved schedules, each with its last and next run."""
    if delete is None:
        _list(_app_of(source), json)
    elif not _app_of(source).schedules.delete_sync(delete):
        raise InvalidArgument(f"no saved schedule is named {delete!r}")
    elif json:
        print_json({"deleted": delete})
    else:
        say(f"Deleted the schedule {delete!r}.")


def _list(app: App, json: bool) -> None:
    async def look() -> tuple[list[dict[str, str | None]], RollCall]:
        statuses = await app.scheduler().status()
        return [each.as_row() for each in statuses], await call_roll(app._client)

    rows, roll_call = run_connected(app, look)
    if json:
        print_json(rows)
    elif rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    else:
        say("No schedules.")
    if rows and roll_call.warning:
        warn(f"Warning: {roll_call.warning}")
    for name in filter(roll_call.lacks, app.schedules):
        warn(f"Warning: {lack_warning(name)}")


def _app_of(source: AppSource) -> App:
    if not source.has_app:
        raise ImproperlyConfigured("schedules are the app's. Name its module, as in -A shop.tasks")
    return source.load()
