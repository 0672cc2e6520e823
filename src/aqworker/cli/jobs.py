"""`aqworker call`, `result` and `signal`."""

from typing import Annotated, Any

import msgspec
import typer

from aqworker.app import App
from aqworker.cli.app_source import AppSource
from aqworker.cli.event_loop import run_connected
from aqworker.cli.options import one_queue
from aqworker.cli.output import print_json, say, warn
from aqworker.config import names, units
from aqworker.errors import InvalidArgument, TaskFailed, read
from aqworker.jobs import Job

Timeout = Annotated[
    str | None,
    typer.Option("-t", "--timeout", metavar="TIME", help="Give up waiting after this long."),
]
Traceback = Annotated[bool, typer.Option("--traceback", help="Show a failure's traceback.")]


def call(
    source: AppSource,
    name: Annotated[str, typer.Argument(help="The task's name.")],
    args: Annotated[
        str, typer.Option("-a", "--args", metavar="JSON", help="Positional arguments, as a list.")
    ] = "[]",
    kwargs: Annotated[
        str, typer.Option("-k", "--kwargs", metavar="JSON", help="Named arguments, as an object.")
    ] = "{}",
    queue: Annotated[
        str | None, typer.Option("-Q", "--queue", callback=one_queue, help="The queue to use.")
    ] = None,
    countdown: Annotated[
        str | None, typer.Option(metavar="TIME", help="Run after this long, such as 30 or 5min.")
    ] = None,
    eta: Annotated[
        str | None, typer.Option(metavar="DATE", help="Run at a time, such as 2030-01-31T09:00Z.")
    ] = None,
    expires: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Do not start after this long, or after this date."),
    ] = None,
    wait: Annotated[bool, typer.Option("-w", "--wait", help="Wait, and print the result.")] = False,
    timeout: Timeout = None,
    traceback: Traceback = False,
) -> None:
    """Enqueue a task by name, and print the job's id."""
    app = source.load()
    positional = _read_json("--args", args, list[Any], """'[1, "two"]'""")
    named = _read_json("--kwargs", kwargs, dict[str, Any], """'{"size": 64}'""")
    _check_name(app, name)
    start = None if eta is None else read("--eta", units.moment, eta)
    seconds = _read_timeout(timeout)

    async def send() -> None:
        job = await app.send(
            name, positional, named, queue=queue, countdown=countdown, eta=start, expires=expires
        )
        if wait or seconds is not None:
            await _print_result(job, seconds, traceback)
        else:
            say(job.id)

    run_connected(app, send)


def result(
    source: AppSource,
    id: Annotated[str, typer.Argument(help="The job's id.")],
    timeout: Timeout = None,
    traceback: Traceback = False,
) -> None:
    """Wait for a job to end, and print its result as JSON."""
    app = source.load()
    seconds = _read_timeout(timeout)
    run_connected(app, lambda: _print_result(app.job(id), seconds, traceback))


def signal(
    source: AppSource,
    id: Annotated[str, typer.Argument(help="The job's id.")],
    name: Annotated[str, typer.Argument(help="The signal's name, as in the task's wait_for.")],
    value: Annotated[str, typer.Option(metavar="JSON", help="What wait_for returns.")] = "null",
) -> None:
    """Send a signal to a job. It is kept until the job waits for it."""
    app = source.load()
    given = _read_json("--value", value, Any, """'{"approved": true}' or '"text"'""")
    run_connected(app, lambda: app.job(id).signal(name, given))
    say(f"Sent {name!r} to {id}.")


async def _print_result(job: Job[Any], timeout: float | None, traceback: bool) -> None:
    try:
        print_json(await job.result(timeout))
    except TaskFailed as failure:
        if traceback and failure.traceback:
            warn(failure.traceback.rstrip())
        raise


def _check_name(app: App, name: str) -> None:
    if app.tasks and app._find_task(name) is None:
        hint = names.suggestion(name, app.tasks) or " Leave out -A to send it all the same."
        raise InvalidArgument(f"the app has no task named {name!r}.{hint}")


def _read_json(flag: str, text: str, shape: Any, example: str) -> Any:
    try:
        return msgspec.json.decode(text, type=shape)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{flag} must be JSON such as {example}: {error}") from None


def _read_timeout(text: str | None) -> float | None:
    return None if text is None else read("--timeout", units.seconds, text)
