"""`aqworker queues` and `aqworker purge`."""

from typing import Annotated

import typer

from aqworker.cli.app_source import AppSource
from aqworker.cli.event_loop import run_connected
from aqworker.cli.options import ForceFlag, JsonFlag, split_names
from aqworker.cli.output import confirm, counted, print_json, print_table, say
from aqworker.errors import InvalidArgument
from aqworker.queues import QueueStats

Only = Annotated[
    list[str] | None,
    typer.Option("-Q", "--queues", metavar="A,B", help="Only these queues. Default: all."),
]


def queues(source: AppSource, only: Only = None, json: JsonFlag = False) -> None:
    """Show how many tasks each queue holds. A blank is a count that the broker cannot give."""
    app = source.load()
    stats = run_connected(app, lambda: app.queues.stats(*_named(only)))
    if json:
        print_json(stats)
        return
    headings = ["queue", "ready", "unacked", "delayed", "dead"]
    if app.conf.outbox is not None:
        headings += ["outbox", "outbox age"]
    print_table(headings, [_row(name, each)[: len(headings)] for name, each in stats.items()])


def _row(queue: str, stats: QueueStats) -> list[object]:
    age = f"{stats.outbox_age:.1f} s" if stats.outbox else None
    return [queue, stats.ready, stats.unacked, stats.delayed, stats.dead, stats.outbox, age]


def purge(
    source: AppSource,
    only: Only = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option("-X", "--exclude-queues", metavar="A,B", help="Leave these queues alone."),
    ] = None,
    force: ForceFlag = False,
) -> None:
    """Delete the tasks that are waiting. Their jobs become REVOKED."""
    app = source.load()
    spared = _named(exclude)
    found = run_connected(app, lambda: app.queues.names(*_named(only)))
    if not (chosen := [name for name in found if name not in spared]):
        say("No queue is left to purge.")
        return
    if not force:
        confirm(f"Delete every waiting task in {', '.join(chosen)} on {app.conf.broker}?")
    count = run_connected(app, lambda: app.queues.purge(*chosen))
    say(f"Purged {counted(count, 'task')} from {', '.join(chosen)}.")


def _named(options: list[str] | None) -> list[str]:
    names = split_names(options)
    if options and not names:  # an unset shell variable must not come to mean every queue
        raise InvalidArgument("-Q and -X need the name of a queue")
    return names
