"""`aqworker jobs`."""

import dataclasses
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Annotated

import typer

from aqworker.app import App
from aqworker.cli.app_source import AppSource
from aqworker.cli.event_loop import run_connected
from aqworker.cli.options import JsonFlag, one_queue
from aqworker.cli.output import EXIT_ERROR, as_json, counted, print_json, print_table, say, warn
from aqworker.client.statuses import JobStatus
from aqworker.config import names
from aqworker.errors import InvalidArgument
from aqworker.formats import previews
from aqworker.formats.records import JobState
from aqworker.history import JobPage, Jobs

_CELL = 60


def jobs(
    source: AppSource,
    id: Annotated[str | None, typer.Argument(help="Show this one job in full.")] = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Only this task's jobs.")] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="Any of pending, delayed, started, retry, waiting, success, failure and revoked.",
        ),
    ] = None,
    queue: Annotated[
        str | None,
        typer.Option("-Q", "--queue", callback=one_queue, help="Only this queue's jobs."),
    ] = None,
    search: Annotated[
        str | None,
        typer.Option(metavar="WORDS", help="Words of the id, task, arguments or errors."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Enqueued since, such as 2h or 2030-01-31T09:00Z."),
    ] = None,
    before: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Enqueued before a time or a job's id, or the next page."
        ),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many.")] = 100,
    timeout: Annotated[
        str, typer.Option("-t", "--timeout", metavar="TIME", help="Stop searching after this long.")
    ] = "30s",
    json: JsonFlag = False,
) -> None:
    """List and search jobs, newest first, or show one job."""
    app = source.load()

    async def find_one(id: str) -> JobStatus | None:
        return await (await _view(app)).get(id, timeout=timeout)

    async def find_page() -> JobPage:
        view = await _view(app)
        return await view.list(
            task, state, queue, search, before, limit, since=since, timeout=timeout
        )

    if id is None:
        page = run_connected(app, find_page)
        _print_page(page, _hints(app, page, task, search), json)
    elif any((task, state, queue, search, since, before)):
        raise InvalidArgument(
            "give a job's id or filters, not both. Quote a search of several words"
        )
    elif (status := run_connected(app, lambda: find_one(id))) is None:
        warn(f"Error: no job has the id {id!r}, or it has expired. To search, use --search.")
        raise typer.Exit(EXIT_ERROR)
    elif json:
        print_json(_as_row(status))
    else:
        _print_job(status)


async def _view(app: App) -> Jobs:
    """Without -A, only the workers know whether a task that was sent by name hides anything."""
    replies = await app.control.inspect().ask("_overview")
    tasks = [
        (name, each["hidden"])
        for r in replies.values()
        for name, each in r.get("tasks", {}).items()
    ]
    known = {*app.tasks, *(name for name, _ in tasks)}
    return app.jobs.hiding({name for name, is_hidden in tasks if is_hidden}, confirmed=known)


def _hints(app: App, page: JobPage, task: str | None, search: str | None) -> Iterator[str]:
    if app.tasks:
        if task and not page and app._find_task(task) is None:
            yield f"The app has no task named {task!r}.{names.suggestion(task, app.tasks)}"
    elif any(job.hides_arguments for job in page) or (search and not page):
        yield "Without -A, a job that was sent by name is hidden until a worker knows its task."


def _print_page(page: JobPage, hints: Iterable[str], json: bool) -> None:
    if json:
        print_json(list(map(_as_row, page)))
    elif page:
        print_table(
            ["id", "task", "state", "queue", "enqueued", "arguments", "error"], map(_row, page)
        )
    else:
        say("No job matches so far." if page.next else "No job matches.")
    for note in (*hints, *page.notes):
        warn(note)
    if page.next:
        cut = (
            ""
            if page.timed_out
            else f"The list is cut after {counted(len(page), 'job')}, and there may be more. "
        )
        warn(f"{cut}To go on, add --before {page.next}")


def _print_job(job: JobStatus) -> None:
    for label, value in _fields(job):
        if value is not None:
            say(f"{label:10}{names.printable(str(value))}")
    for number, each in enumerate(job.earlier_attempts):
        where = f" on {each.worker}" if each.worker else ""
        line = f"attempt {each.attempt} ended at {_when(each.at)}{where}: {each.failure}"
        say(f"{'' if number else 'earlier':10}{names.printable(line)}")
        if number == 0 and job.attempts_left_out:
            say(f"{'':10}({counted(job.attempts_left_out, 'attempt')} left out)")
    if job.failure and job.failure.traceback and not job.never_ran:
        say(f"\n{job.failure.traceback.rstrip()}")
    if job.abridged:
        warn("Only the start of the long arguments is kept.")


def _fields(job: JobStatus) -> Iterator[tuple[str, object]]:
    yield from (("id", job.id), ("task", job.task), ("state", _state(job)), ("queue", job.queue))
    if job.args is not None:
        yield from (("args", as_json(job.args)), ("kwargs", as_json(job.kwargs)))
    yield from (("enqueued", _when(job.enqueued_at)), ("due", _when(job.due_at)))
    yield from (("started", _when(job.started_at)), ("ended", _when(job.ended_at)))
    yield from (("worker", job.worker), ("attempt", None if job.never_ran else job.attempt))
    yield from (("parent", job.parent_id), ("root", job.root_id), ("workflow", job.workflow_id))
    yield "progress", job.progress and as_json(job.progress)
    yield "waits for", previews.awaited(job.waiting_for) or None
    yield "error", _error(job)


def _as_row(job: JobStatus) -> dict[str, object]:
    return {each.name: getattr(job, each.name) for each in dataclasses.fields(job)}


def _row(job: JobStatus) -> tuple[object, ...]:
    named = (f"{name}={as_json(value)}" for name, value in (job.kwargs or {}).items())
    arguments = ", ".join([*map(as_json, job.args or ()), *named])
    when, error = _when(job.enqueued_at), _error(job) or ""
    return job.id, job.task, _state(job), job.queue, when, _cut(arguments), _cut(error, 2 * _CELL)


def _state(job: JobStatus) -> str:
    is_queued = job.state in (JobState.PENDING, JobState.RETRY)
    is_delayed = is_queued and job.due_at and job.due_at > datetime.now(UTC)
    return f"{job.state} (delayed)" if is_delayed else job.state


def _error(job: JobStatus) -> str | None:
    if job.failure is None:
        return None
    if not job.never_ran:
        return str(job.failure)
    step = job.stopped_by
    which = f"step {step.task}[{step.id}]" if step else "an earlier step"
    return f"never ran: {which} {'was revoked' if job.failure.type == 'Revoked' else 'failed'}"


def _cut(text: str, limit: int = _CELL) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def _when(moment: datetime | None) -> str | None:
    return None if moment is None else f"{moment:%Y-%m-%d %H:%M:%S}Z"
