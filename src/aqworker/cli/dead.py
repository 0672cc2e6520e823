"""`aqworker dead`."""

from contextlib import aclosing
from datetime import datetime
from typing import Annotated

import typer

from aqworker.cli.app_source import AppSource
from aqworker.cli.event_loop import run_connected
from aqworker.cli.options import ForceFlag, JsonFlag, one_queue
from aqworker.cli.output import as_json, confirm, counted, print_json, print_table, say, warn
from aqworker.config.names import printable
from aqworker.dead_letters import DeadLetter, bulk
from aqworker.dead_letters.api import source_of
from aqworker.dead_letters.filters import Filter, LetterFilters
from aqworker.dead_letters.letter import short_arguments
from aqworker.dead_letters.surveys import MAX_PAGE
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
Everything = Annotated[
    bool, typer.Option("--all", help="Every dead letter that the filters let through.")
]
OfTask = Annotated[str | None, typer.Option("--task", help="Only letters of this task.")]
WithError = Annotated[
    str | None, typer.Option("--error", help="Only letters with these words in their error.")
]
WithWords = Annotated[
    str | None,
    typer.Option(
        "--search", help="Only letters with these words in their id, task, arguments or errors."
    ),
]
InGroup = Annotated[
    str | None, typer.Option("--group", help="Only letters of this group, from `dead groups`.")
]


def dead(source: AppSource) -> None:
    """List, show, replay or discard the tasks that could not run or failed for good."""


def list_letters(
    source: AppSource,
    queue: OneQueue = None,
    task: OfTask = None,
    error: WithError = None,
    search: WithWords = None,
    group: InGroup = None,
    newest: Annotated[bool, typer.Option("--newest", help="Start with the newest.")] = False,
    after: Annotated[
        str | None, typer.Option(help="Go on from where an earlier --newest has stopped.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many.")] = 100,
    json: JsonFlag = False,
    reveal: Reveal = False,
) -> None:
    """List dead letters, oldest first unless you ask for --newest."""
    app = source.load()
    filters = LetterFilters(task=task, error=error, search=search, group=group)
    more: str | None
    if newest or after:
        size = min(limit, MAX_PAGE)
        page = run_connected(
            app, lambda: app.dead_letters.search(queue, limit=size, after=after, **filters)
        )
        found, span = page.letters, f"{page.offset + 1:,} to {page.offset + size:,}"
        more = page.next and f"These are {span} of {page.matched:,}. Go on with --after {page.next}"
    else:
        found = run_connected(app, lambda: app.dead_letters.list(queue, limit=limit + 1, **filters))
        advice = f"Only the first {limit} are shown. Raise --limit for more, or use --newest."
        more = advice if len(found) > limit else None
    letters = [letter if reveal else letter.redacted() for letter in found[:limit]]
    if json:
        print_json([_summary(letter) for letter in letters])
    elif letters:
        headings = ["key", "id", "queue", "task", "reason", "died", "error", "arguments"]
        print_table(headings, map(_row, letters))
    else:
        say(_none(filters))
    if more:
        warn(more)


def groups(
    source: AppSource,
    queue: OneQueue = None,
    task: OfTask = None,
    error: WithError = None,
    search: WithWords = None,
    json: JsonFlag = False,
) -> None:
    """Count dead letters by task and error, largest group first."""
    app = source.load()
    filters = LetterFilters(task=task, error=error, search=search)
    found = run_connected(app, lambda: app.dead_letters.search(queue, limit=1, **filters))
    if json:
        print_json(found.groups)
    elif found.groups:
        rows = [(g.id, g.count, g.task, _when(g.last_died), g.error) for g in found.groups]
        print_table(["group", "count", "task", "last died", "error"], rows)
    else:
        say(_none(filters))
    if found.ungrouped:
        warn(f"Not in these groups: {counted(found.ungrouped, 'dead letter')}. Add a filter.")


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
    shown = _summary(letter) | {"died": _when(letter.died)}
    for label, value in (shown | {key: as_json(each) for key, each in contents.items()}).items():
        if value is not None:
            say(f"{label:9}{printable(str(value))}")
    if letter.failure.traceback:
        say(f"\n{letter.failure.traceback.rstrip()}")
    if not reveal and HIDDEN in as_json(contents):
        warn("Add --reveal to see what is hidden.")


def replay(
    source: AppSource,
    ids: Ids = None,
    everything: Everything = False,
    queue: OneQueue = None,
    task: OfTask = None,
    error: WithError = None,
    search: WithWords = None,
    group: InGroup = None,
) -> None:
    """Enqueue dead letters again as new jobs, which go on from the failure, and print their ids."""
    filters = LetterFilters(task=task, error=error, search=search, group=group)
    _require_choice(ids, everything, filters)
    app = source.load()

    async def replay_named(ids: list[str]) -> int:
        for job in (jobs := await app.dead_letters.replay(*ids, queue=queue)):
            say(job.id)
        return len(jobs)

    async def replay_matching() -> int:
        queues, count = await app.queues.names(*filter(None, [queue])), 0
        matching = bulk.Matching(queues, Filter.of(filters))
        async with aclosing(bulk.replay(source_of(app.dead_letters), matching)) as outcomes:
            async for outcome in outcomes:
                count += outcome.removed
                for job in outcome.jobs:
                    say(job.message.id)
                for refusal in outcome.refusals:
                    warn(f"{refusal.key} stays: {refusal.error}")
        return count

    count = run_connected(app, lambda: replay_named(ids) if ids else replay_matching())
    warn(f"Replayed {counted(count, 'dead letter')}.")


def discard(
    source: AppSource,
    ids: Ids = None,
    everything: Everything = False,
    queue: OneQueue = None,
    task: OfTask = None,
    error: WithError = None,
    search: WithWords = None,
    group: InGroup = None,
    force: ForceFlag = False,
) -> None:
    """Delete dead letters."""
    filters = LetterFilters(task=task, error=error, search=search, group=group)
    _require_choice(ids, everything, filters)
    app = source.load()
    letters, as_of = app.dead_letters, None
    place = f"in {queue or 'every queue'} on {app.conf.broker}"
    if _has_any(filters) and not force:
        found = run_connected(app, lambda: letters.search(queue, limit=1, **filters))
        if not found.matched:
            say(_none(filters))
            return
        confirm(f"Delete {counted(found.matched, 'matching dead letter')} {place}?")
        as_of = found.as_of
    elif everything and not force:
        confirm(f"Delete every dead letter {place}?")
    if ids:
        count = run_connected(app, lambda: letters.discard(*ids, queue=queue))
    else:
        count = run_connected(app, lambda: letters.discard_all(queue, as_of=as_of, **filters))
    say(f"Discarded {counted(count, 'dead letter')}.")


def _require_choice(ids: list[str] | None, everything: bool, filters: LetterFilters) -> None:
    if bool(ids) == (everything or _has_any(filters)):
        raise InvalidArgument(
            "give either the ids of dead letters, or else --all or a filter such as --task"
        )


def _has_any(filters: LetterFilters) -> bool:
    return bool(Filter.of(filters))


def _none(filters: LetterFilters) -> str:
    return "No dead letter matches." if _has_any(filters) else "No dead letters."


def _summary(letter: DeadLetter) -> dict[str, object]:
    names = ("key", "id", "queue", "task", "reason", "attempt", "died", "failure")
    return {name: getattr(letter, name) for name in names}


def _row(letter: DeadLetter) -> tuple[object, ...]:
    parts = [text for text in short_arguments(letter) or () if text not in ("()", "{}")]
    texts = clip(str(letter.failure), 200), clip(" ".join(parts), 80)
    return (
        letter.key,
        letter.id,
        letter.queue,
        letter.task,
        letter.reason,
        _when(letter.died),
        *texts,
    )


def _when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}Z"
