"""`aqworker dead`."""

from typing import Annotated

import typer

from aqworker.cli.app_source import AppSource
from aqworker.cli.event_loop import run_connected
from aqworker.cli.options import ForceFlag, JsonFlag, one_queue
from aqworker.cli.output import as_json, confirm, counted, print_json, print_table, say, warn
from aqworker.config.names import printable
from aqworker.dead_letters import DeadLetter
from aqworker.errors import InvalidArgument
from aqworker.formats.previews import HIDDEN
from aqworker.formats.records import clip

OneQueue = Annotated[
    str | None, typer.Option("-Q", "--queue", callback=one_queue, help="The queue. Default: all.")
]
Ids = Annotated[
    list[str] | None, typer.Argument(help="The keys of dead letters, or their jobs' ids.")
]
Reveal = Annotated[
    bool, typer.Option("--reveal", help="Show hidden arguments, secrets and unreadable messages.")
]
Everything = Annotated[bool, typer.Option("--all", help="Every dead letter.")]


def dead(source: AppSource) -> None:
    """List, show, replay or discard the tasks that could not run or failed for good."""


def list_letters(
    source: AppSource,
    queue: OneQueue = None,
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many.")] = 100,
    json: JsonFlag = False,
    reveal: Reveal = False,
) -> None:
    """List dead letters, oldest first."""
    app = source.load()
    found = run_connected(app, lambda: app.dead_letters.list(queue, limit=limit + 1))
    letters = [letter if reveal else letter.redacted() for letter in found[:limit]]
    if json:
        print_json([_summary(letter) for letter in letters])
    elif letters:
        headings = ["key", "id", "queue", "task", "reason", "died", "error"]
        print_table(headings, map(_row, letters))
    else:
        say("No dead letters.")
    if len(found) > limit:
        warn(f"Only the first {limit} are shown. Raise --limit for more.")


def show(
    source: AppSource,
    id: Annotated[str, typer.Argument(help="The dead letter's key, or its job's id.")],
    queue: OneQueue = None,
    json: JsonFlag = False,
    reveal: Reveal = False,
) -> None:
    """Show one dead letter, with its arguments and traceback."""
    app = source.load()
    found = run_connected(app, lambda: app.dead_letters.get(id, queue=queue))
    letter = found if reveal else found.redacted()
    arguments = letter.arguments()
    contents: dict[str, object] = (
        {"args": arguments[0], "kwargs": arguments[1]}
        if arguments
        else {"body": letter.body.decode(errors="backslashreplace")}
    )
    if json:
        print_json(_summary(letter) | contents)
        return
    shown = _summary(letter) | {"died": _when(letter)}
    for label, value in (shown | {key: as_json(each) for key, each in contents.items()}).items():
        if value is not None:
            say(f"{label:9}{printable(str(value))}")
    if letter.failure.traceback:
        say(f"\n{letter.failure.traceback.rstrip()}")
    if not reveal and HIDDEN in as_json(contents):
        warn("Add --reveal to see what is hidden.")


def replay(
    source: AppSource, ids: Ids = None, everything: Everything = False, queue: OneQueue = None
) -> None:
    """Enqueue dead letters again as new jobs, and print the new ids."""
    _require_choice(ids, everything)
    app = source.load()
    letters = app.dead_letters
    jobs = run_connected(
        app, lambda: letters.replay(*ids, queue=queue) if ids else letters.replay_all(queue)
    )
    for job in jobs:
        say(job.id)
    warn(f"Replayed {counted(len(jobs), 'dead letter')}.")


def discard(
    source: AppSource,
    ids: Ids = None,
    everything: Everything = False,
    queue: OneQueue = None,
    force: ForceFlag = False,
) -> None:
    """Delete dead letters."""
    _require_choice(ids, everything)
    app = source.load()
    if everything and not force:
        confirm(f"Delete every dead letter in {queue or 'every queue'} on {app.conf.broker}?")
    letters = app.dead_letters
    count = run_connected(
        app, lambda: letters.discard(*ids, queue=queue) if ids else letters.discard_all(queue)
    )
    say(f"Discarded {counted(count, 'dead letter')}.")


def _require_choice(ids: list[str] | None, everything: bool) -> None:
    if bool(ids) == everything:
        raise InvalidArgument("give either the ids of dead letters or --all")


def _summary(letter: DeadLetter) -> dict[str, object]:
    names = ("key", "id", "queue", "task", "reason", "attempt", "died", "failure")
    return {name: getattr(letter, name) for name in names}


def _row(letter: DeadLetter) -> tuple[object, ...]:
    error = clip(str(letter.failure), 200)
    return letter.key, letter.id, letter.queue, letter.task, letter.reason, _when(letter), error


def _when(letter: DeadLetter) -> str:
    return f"{letter.died:%Y-%m-%d %H:%M:%S}Z"
