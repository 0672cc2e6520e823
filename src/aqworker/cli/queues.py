"""`aqworker queues`, `pause`, `resume` and `purge`."""

import contextlib
from dataclasses import asdict
from typing import Annotated

import typer

from aqworker.app import App
from aqworker.cli.app_source import AppSource
from aqworker.cli.event_loop import run_connected
from aqworker.cli.options import ForceFlag, JsonFlag, split_names
from aqworker.cli.output import confirm, counted, print_json, print_table, say, warn
from aqworker.control import pausing
from aqworker.errors import AqworkerError, InvalidArgument
from aqworker.monitor.backlogs import Backlog, backlog_of
from aqworker.queues import Queues, QueueStats

Only = Annotated[
    list[str] | None,
    typer.Option("-Q", "--queues", metavar="A,B", help="Only these queues. Default: all."),
]
Names = Annotated[list[str], typer.Argument(metavar="QUEUE...", help="One queue or more.")]


def queues(source: AppSource, only: Only = None, json: JsonFlag = False) -> None:
    """Show each queue's counts and oldest task. A blank count is one the broker cannot give."""
    app = source.load()
    stats, backlogs = run_connected(app, lambda: _count(app, _named(only)))
    if json:
        print_json({name: asdict(each) | asdict(backlogs[name]) for name, each in stats.items()})
        return
    headings = ["queue", "ready", "unacked", "delayed", "waiting", "dead", "backlog", "oldest"]
    if app.conf.outbox is not None:
        headings += ["outbox", "outbox age"]
    rows = [_row(name, each, backlogs[name])[: len(headings)] for name, each in stats.items()]
    if any(each.paused for each in stats.values()):
        headings.append("state")
        for row, each in zip(rows, stats.values(), strict=True):
            row.append("paused" if each.paused else None)
    print_table(headings, rows)


async def _count(app: App, only: list[str]) -> tuple[dict[str, QueueStats], dict[str, Backlog]]:
    stats, workers = await app.queues.stats(*only), []
    # Only workers know what they have prefetched, or hold back under a rate_limit.
    if any((each.ready, each.unacked, each.delayed) != (0, 0, 0) for each in stats.values()):
        with contextlib.suppress(AqworkerError):
            replies = await app.control.inspect(timeout=1).ask("_overview")
            workers = [each for each in replies.values() if "error" not in each]
    consumed = {queue for each in workers for queue in each["queues"]}
    backlogs = {
        name: backlog_of(name, each, workers, name in consumed) for name, each in stats.items()
    }
    return stats, backlogs


def _row(queue: str, stats: QueueStats, backlog: Backlog) -> list[object]:
    oldest = "unknown" if backlog.oldest_age is None else None
    if backlog.oldest_age:
        oldest = f"{'>' * backlog.age_is_lower_bound}{backlog.oldest_age:.1f} s"
    age = f"{stats.outbox_age:.1f} s" if stats.outbox else None
    counts = stats.ready, stats.unacked, stats.delayed, stats.waiting, stats.dead, backlog.backlog
    return [queue, *counts, oldest, stats.outbox, age]


def pause(source: AppSource, names: Names) -> None:
    """Keep all workers, later ones too, from starting a queue's tasks. Running tasks finish."""
    _set_paused(source, names, True)


def resume(source: AppSource, names: Names) -> None:
    """Let workers start a paused queue's tasks again."""
    _set_paused(source, names, False)


def _set_paused(source: AppSource, words: list[str], paused: bool) -> None:
    app = source.load()

    async def change() -> None:
        for queue in await _meant_by(words, app.queues):
            result = await app.queues.set_paused(queue, paused)
            say(pausing.report(queue, paused, result))
            for warning in result.warnings:
                warn(f"Warning: {warning}")

    run_connected(app, change)


async def _meant_by(words: list[str], queues: Queues) -> list[str]:
    """A word is a list of names, unless a queue has just that name, with its commas or spaces."""
    meant = []
    for word in words:
        is_whole = not word.isalnum() and await _is_a_queue(word, queues)
        meant += [word] if is_whole else split_names([word])
    if not meant:
        raise InvalidArgument("give the name of a queue")
    return list(dict.fromkeys(meant))


async def _is_a_queue(word: str, queues: Queues) -> bool:
    """RabbitMQ lists only the declared queues, but it can count the tasks in any."""
    try:
        return word in await queues.names() or (await queues.stats(word))[word].ready > 0
    except InvalidArgument:  # it cannot be one name
        return False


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
