"""`aqworker run`."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from enum import StrEnum
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated

import typer

from aqworker.app import App
from aqworker.cli.output import counted, split_names, warn
from aqworker.cli.target import Target
from aqworker.errors import ImproperlyConfigured
from aqworker.names import printable
from aqworker.timing import spawn, stop

if TYPE_CHECKING:
    from aqworker.worker import Worker

logger = logging.getLogger("aqworker")


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    CRITICAL = "critical"


def run(
    target: Target,
    queues: Annotated[
        list[str] | None,
        typer.Option(
            "-Q", "--queues", metavar="A,B", help="The queues to take from. Default: the app's."
        ),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            "-c",
            "--concurrency",
            min=1,
            help="Pool processes; also caps coroutines. Default: the CPUs available.",
        ),
    ] = None,
    coroutines: Annotated[
        int | None, typer.Option(min=1, help="Coroutines at once. Default: -c, or else 100.")
    ] = None,
    hostname: Annotated[
        str | None,
        typer.Option("-n", "--hostname", metavar="NAME", help="The node's name, such as w1@%h."),
    ] = None,
    loglevel: Annotated[
        LogLevel | None,
        typer.Option("-l", "--loglevel", case_sensitive=False, help="info logs every task."),
    ] = None,
    soft_time_limit: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Raise SoftTimeLimitExceeded in a task after this long."),
    ] = None,
    time_limit: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Stop a task after this long, such as 30 or 5min."),
    ] = None,
) -> None:
    """Run tasks until stopped. TERM or Ctrl-C lets running tasks finish; QUIT requeues them."""
    from aqworker.worker import Worker

    if target.app_spec is None:
        raise ImproperlyConfigured("a worker needs tasks. Name their module, as in -A shop.tasks")
    app = target.load()
    flags = {
        "worker_concurrency": concurrency,
        "worker_coroutines": coroutines,
        "task_soft_time_limit": soft_time_limit,
        "task_time_limit": time_limit,
    }
    app.conf.update(**{name: value for name, value in flags.items() if value is not None})
    # A pool child must import the app's module too, since the tasks may be registered from there.
    app.conf.imports = (*app.conf.imports, target.module_name)
    _set_up_logging(loglevel)
    chosen = None if queues is None else split_names(",".join(queues))
    _run_to_the_end(Worker(app, queues=chosen, hostname=hostname), app)


def _set_up_logging(level: LogLevel | None) -> None:
    from aqworker.worker.logs import TextFormatter

    if level is not None:
        logging.root.setLevel(level.upper())
    if not logging.root.handlers:  # an app that set up logging keeps its own handlers
        handler = logging.StreamHandler()
        handler.setFormatter(TextFormatter())
        logging.root.addHandler(handler)
    logging.captureWarnings(True)


def _run_to_the_end(worker: "Worker", app: App) -> None:
    import uvloop

    # Not asyncio.run, which would wait for ever on a coroutine that ignores its cancellation.
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    serving = loop.create_task(_serve(worker, app))
    while not serving.done():
        # asyncio lets these out of any task, such as one that a user's coroutine has started.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_until_complete(serving)
    serving.result()
    if leftovers := asyncio.all_tasks(loop):
        for task in leftovers:
            task.cancel()
        loop.run_until_complete(asyncio.wait(leftovers, timeout=1))
    if worker.has_strays or asyncio.all_tasks(loop):
        logging.shutdown()
        sys.stdout.flush()
        os._exit(0)
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


async def _serve(worker: "Worker", app: App) -> None:
    signals = spawn(_obey_signals(worker))
    try:
        async with worker:
            if not worker.stopping:
                warn(_banner(worker))
            await worker.wait()
    finally:
        await app.close()
        await stop(signals)


async def _obey_signals(worker: "Worker") -> None:
    from anyio import open_signal_receiver

    warned = False
    with open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGQUIT) as signals:
        async for signum in signals:
            if signum == signal.SIGQUIT or (signum == signal.SIGINT and warned):
                logger.warning("cold shutdown: running tasks go back to their queues")
                worker.stop(cold=True)
            elif not warned:
                logger.warning("warm shutdown: running tasks may finish. Ctrl-C again stops them")
                worker.stop()
            warned = True


def _banner(worker: "Worker") -> str:
    settings = worker.settings
    pool = counted(worker.processes, "process") if worker.processes else "no pool"
    tasks = [f"{name} ({task.spec.executor})" for name, task in sorted(worker.tasks.items())]
    lines = {
        "node": [worker.hostname],
        "broker": [str(settings.broker)],
        "store": [str(settings.store or "none: results go only to the sender")],
        "queues": [", ".join(worker.queues)],
        "slots": [f"{counted(worker.coroutines, 'coroutine')}, {pool}"],
        "tasks": tasks or ["none"],
    }
    rows = [
        f"  {label if index == 0 else '':8}{printable(value)}"
        for label, values in lines.items()
        for index, value in enumerate(values)
    ]
    return "\n".join([f"aqworker {version('aqworker')}", *rows, "ready"])
