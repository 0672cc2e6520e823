"""A worker as a process of its own: its event loop, signals and banner."""

import asyncio
import contextlib
import gc
import io
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from anyio import open_signal_receiver

from aqworker.cli import reloading
from aqworker.cli.daemon import Launch, outlive_early_signals
from aqworker.cli.output import counted
from aqworker.config.names import printable
from aqworker.control.pausing import list_queues
from aqworker.runtime import green, loops
from aqworker.runtime.forks import WORKER_SIGNALS
from aqworker.runtime.garbage import skip_futile_collections
from aqworker.runtime.timing import spawn, stop
from aqworker.worker.bridge import Bridge
from aqworker.worker.commands.inspection import StatsView
from aqworker.worker.worker import Worker

logger = logging.getLogger("aqworker")


@dataclass
class Ending:
    """What the process should do now that its worker has stopped."""

    restart: bool = False
    abandon: bool = False
    """Whether tasks that could not be stopped would keep the interpreter from exiting."""


def serve(worker: Worker, launch: Launch, autoreload: bool, beat: bool) -> Ending:
    """Run the worker until it stops, and say how the process should end."""
    gc.freeze()  # what has been imported is here to stay, so collections need not look at it
    # An app may have undone this, and a lost connection would then kill the worker.
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    process = _WorkerProcess(worker, launch)
    loop = loops.main_loop(worker.settings.worker_loop)
    loops.run_on(loop, process.run(autoreload, beat))
    all_ended = loops.cancel_leftovers(loop, patience=1)
    abandon = not all_ended or bool(worker.parts and worker.parts.has_stray_threads)
    if not abandon:
        loops.close(loop)
    return Ending(process.restart, abandon)


class _WorkerProcess:
    def __init__(self, worker: Worker, launch: Launch) -> None:
        self._worker = worker
        self._launch = launch
        self._on_terminal = sys.stderr.isatty()
        self._interrupted = False
        self._restart_wanted = False

    @property
    def restart(self) -> bool:
        """A request to stop, before or after, outranks one to restart."""
        return self._restart_wanted and self._worker.stop_requests == 1

    async def run(self, autoreload: bool, beat: bool) -> None:
        worker = self._worker
        helpers = [spawn(self._obey_signals()), spawn(skip_futile_collections())]
        if autoreload:
            changes = reloading.Changes(worker.app)
            helpers.append(spawn(self._restart_on_change(changes)))
        try:
            async with worker, contextlib.AsyncExitStack() as extras:
                if worker.parts is not None and not worker.stopping:
                    if beat:
                        await extras.enter_async_context(worker.app.scheduler())
                    self._launch.ready(_banner(worker.parts.stats, worker.bridges))
                await worker.wait()
        finally:
            await worker.app.close()
            await stop(*helpers)

    async def _obey_signals(self) -> None:
        try:
            with open_signal_receiver(*WORKER_SIGNALS) as signals:
                async for signum in signals:
                    self._obey(signum)
        finally:
            outlive_early_signals()

    def _obey(self, signum: int) -> None:
        if signum == signal.SIGUSR1:
            logger.warning("stacks of all threads and tasks:\n%s", _stacks())
        elif signum == signal.SIGHUP and self._on_terminal == os.isatty(2):
            self._restart("on SIGHUP")
        else:  # which includes the hang-up of a terminal that has gone
            self._shut_down(signum)

    def _shut_down(self, signum: int) -> None:
        cold = signum == signal.SIGQUIT or (signum == signal.SIGINT and self._interrupted)
        if cold:
            logger.warning("cold shutdown: running tasks go back to their queues")
        elif not self._interrupted:
            logger.warning("warm shutdown: running tasks may finish. Ctrl-C again stops them")
        self._interrupted = True
        self._worker.stop(cold=cold)

    async def _restart_on_change(self, changes: reloading.Changes) -> None:
        self._restart(f"because {await changes.first()} has changed")

    def _restart(self, why: str) -> None:
        if not self._worker.stopping:
            logger.warning("restarting %s: running tasks may finish", why)
            self._restart_wanted = True
            self._worker.stop()


def _stacks() -> str:
    out = io.StringIO()
    frames = sys._current_frames()
    for thread in threading.enumerate():
        out.write(f"Thread {thread.name}:\n")
        traceback.print_stack(frames.get(thread.ident or 0), file=out)
    for task in asyncio.all_tasks():
        out.write(f"Task {task.get_name()}:\n")
        awaited: object = task.get_coro()
        # A task's own stack is one frame. The rest is the chain of what each frame awaits.
        while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
            traceback.print_stack(frame, limit=1, file=out)
            awaited = getattr(awaited, "cr_await", None) or frame.f_locals.get("coroutine")
    return out.getvalue().rstrip()


def _banner(worker: StatsView, bridges: Sequence[Bridge]) -> str:
    settings, capacity = worker.settings, worker.capacity
    processes = capacity.pool.can_stop
    pool = counted(capacity.concurrency, "process" if processes else "thread")
    if rule := capacity.autoscaler:
        pool += f" (autoscaled from {rule.min} to {rule.max})"
    if not capacity.has_pool:
        pool = "no pool"
    places = {"process": "process" if processes else "thread"}
    tasks = [
        f"{name} ({places.get(task.spec.executor, task.spec.executor)})"
        for name, task in sorted(worker.tasks.items())
        if not task.is_built_in
    ]
    port = settings.worker_http_port
    lines = {
        "node": [worker.identity.member.name],
        "broker": [str(settings.broker)],
        "store": [str(settings.store or "none: results go only to the sender")],
        "queues": [list_queues(worker.consumers.queues, worker.consumers.paused)],
        **{bridge.system: bridge.banner() for bridge in bridges},
        "slots": [f"{counted(capacity.coroutines, 'coroutine')}, {pool}"],
        "http": [f"{settings.worker_http_host} port {port}"] if port else [],
        "gevent": ["patch_all() applies to pool processes only"] if green.has_declined() else [],
        "tasks": tasks or ["none"],
    }
    rows = [
        f"  {label if index == 0 else '':8}{printable(value)}"
        for label, values in lines.items()
        for index, value in enumerate(values)
    ]
    return "\n".join([f"aqworker {version('aqworker')}", *rows, "ready"])
