"""`aqworker events` and `aqworker dashboard`."""

import ipaddress
import os
import socket
import sys
from typing import Annotated

import msgspec
import typer

from aqworker.app import App
from aqworker.cli.app_source import AppSource, allow_local_imports
from aqworker.cli.event_loop import run_until_signal
from aqworker.cli.options import split_names
from aqworker.cli.output import warn
from aqworker.config import environment, plugins, units
from aqworker.config.names import printable
from aqworker.errors import AqworkerError, ImproperlyConfigured, InvalidArgument, read
from aqworker.events import Camera
from aqworker.formats.records import Failure
from aqworker.runtime.ports import listen


def events(
    source: AppSource,
    dump: Annotated[
        bool, typer.Option("-d", "--dump", help="Print each event as a line of JSON.")
    ] = False,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="A,B", help="With --dump: only these, such as task-failed."),
    ] = None,
    camera: Annotated[
        str | None,
        typer.Option("-c", "--camera", metavar="MODULE:CLASS", help="Take snapshots with this."),
    ] = None,
    frequency: Annotated[
        str | None,
        typer.Option(
            "-F", "--frequency", "--freq", metavar="TIME", help="Between snapshots. Default: 1s."
        ),
    ] = None,
) -> None:
    """Watch workers, queues and tasks. Task events are on for as long as it runs."""
    if dump and camera:
        raise InvalidArgument("give either --dump or --camera")
    if (types and not dump) or (frequency and not camera):
        raise InvalidArgument("--type goes with --dump, and --frequency with --camera")
    app = source.load()
    if dump:
        run_until_signal(_dump(app, types and split_names(types)))
    elif camera:
        run_until_signal(_record(app, camera, frequency or "1s"))
    else:
        plugins.require_extra("monitor", "the terminal monitor", "textual")
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise InvalidArgument("the monitor needs a terminal. For a pipe or a file, use --dump")
        run_until_signal(_show(app))


def dashboard(
    source: AppSource,
    port: Annotated[int, typer.Option("-p", "--port", help="The port.")] = 5555,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(help="Ask every visitor for this. Also read from AQWORKER_DASHBOARD_TOKEN."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Further host names by which it is reached."),
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow no action.")] = False,
) -> None:
    """Serve the web monitor, with its JSON API and /metrics."""
    plugins.require_extra("monitor", "the dashboard", "uvicorn")
    import uvicorn

    app, host = source.load(), host.strip().strip("[]")
    if token is None:
        token = environment.variable("DASHBOARD_TOKEN")
    if token is None and not _is_loopback(host):
        raise ImproperlyConfigured(
            f"on {host or 'every address'} other machines could use the dashboard, so it needs "
            "a token. Set AQWORKER_DASHBOARD_TOKEN, or give --token"
        )
    hosts = split_names(allow_host)
    if not _is_loopback(host):
        hosts += [host, socket.gethostname()]
    web = app.dashboard(
        token=token, unauthenticated=token is None, hosts=hosts, read_only=read_only
    )
    config = uvicorn.Config(web, log_level="warning", lifespan="off", timeout_graceful_shutdown=2)

    async def serve(listener: socket.socket) -> None:
        async with web:
            if problem := web.monitor.problem:
                warn(f"Warning: {problem}. Trying again until it works")
            address = f"[{host}]" if ":" in host else host
            warn(f"Watching {app.conf.broker} at http://{address}:{port}/")
            await uvicorn.Server(config).serve([listener])

    with listen(host, read("--port", units.port, port)) as listener:
        run_until_signal(serve(listener))


async def _dump(app: App, types: list[str] | None) -> None:
    async with app.events.subscribe(types, enable=True) as subscription:
        warn(f"Listening to {app.conf.broker}")
        try:
            async for event in subscription:
                print(printable(msgspec.json.encode(event).decode()), flush=True)
        except BrokenPipeError:  # as when piped into `head`. Keep the flush at exit from failing
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        finally:
            if subscription.dropped:
                warn(f"{subscription.dropped:,} events came too fast, and were dropped.")


async def _record(app: App, reference: str, frequency: str) -> None:
    freq = read("--frequency", units.positive_seconds, frequency)
    allow_local_imports()
    cls = plugins.load_subclass("--camera", reference, Camera)  # type: ignore[type-abstract]
    try:
        await app.events.record(cls(freq=freq))
    except AqworkerError:
        raise
    except Exception as error:
        raise AqworkerError(f"the camera {reference} failed with {Failure.of(error)}") from None


async def _show(app: App) -> None:
    from aqworker.monitor.monitor import Monitor
    from aqworker.monitor.terminal import TerminalMonitor

    async with app, Monitor(app) as monitor:
        await TerminalMonitor(monitor).run_async()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
