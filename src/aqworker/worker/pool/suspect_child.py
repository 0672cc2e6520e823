"""Running suspects in child processes: the child's side. It runs any number of tasks at once."""

import asyncio
import contextvars
import functools
import os
import threading
from collections.abc import Iterator

from aqworker.app import App
from aqworker.context import running_job
from aqworker.formats import message
from aqworker.runtime import green, loops
from aqworker.worker.pool import final_failure, protocol
from aqworker.worker.pool.child_main import Parent
from aqworker.worker.pool.child_setup import explain_failed_start, load_app
from aqworker.worker.pool.log_relay.sender import LogSender
from aqworker.worker.pool.process_child import flush_output, job_for, mismatch
from aqworker.worker.pool.progress_notes import ProgressSender, Reporting
from aqworker.worker.pool.run_notes import RemoteHost
from aqworker.worker.pool.thread_pool import ThreadPool
from aqworker.worker.run import attempts
from aqworker.worker.run.executors import run_coroutine
from aqworker.worker.run.open_resources import OpenResources
from aqworker.worker.run.outcomes import OwnOutcome
from aqworker.worker.run.progress_writer import INTERVAL
from aqworker.worker.run.runs import time_limit_passed


def serve(parent: Parent) -> None:
    """Load the app, and run suspects side by side until the worker lets this child go."""
    green.decline_patches()
    requests = parent.requests()
    output = protocol.decode_output_setup(next(requests))
    logs = LogSender(output, lambda note: parent.send(message.encode(note), note=True))
    try:
        setup = protocol.decode_setup(next(requests))
        app = load_app(setup)
        logs.mirror_worker()
    except BaseException as error:
        parent.send(explain_failed_start(error))
        return
    loops.run_on(loops.main_loop(app.conf.worker_loop), _Child(parent, app).serve(requests, setup))


class _Child:
    def __init__(self, parent: Parent, app: App) -> None:
        self._parent = parent
        self._app = app
        self._threads = ThreadPool(0)
        self._runners: dict[int, asyncio.Task[OwnOutcome]] = {}
        self._hosts: dict[int, RemoteHost] = {}
        self._cancelled: dict[int, float | None] = {}
        """For each task that the worker has cancelled, the time limit that passed, if one did."""
        self._progress = ProgressSender(self._send_note)

    async def serve(self, requests: Iterator[bytes], setup: protocol.Setup) -> None:
        resources = OpenResources()
        try:
            wanted = [each for each in self._app.resources.values() if each.name in setup.resources]
            await resources.open(wanted, on_broken=lambda error: os._exit(1))
        except Exception as error:
            await resources.close()
            self._parent.send(explain_failed_start(error))
            return
        self._parent.send(b"")
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()

        def read() -> None:
            for body in requests:
                loop.call_soon_threadsafe(self._obey, protocol.decode_order(body), context=context)

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        while reader.is_alive():  # noqa: ASYNC110
            await asyncio.sleep(INTERVAL)
        await resources.close()
        await self._app.close()

    def _obey(self, order: protocol.Start | protocol.Cancel) -> None:
        if isinstance(order, protocol.Start):
            self._runners[order.serial] = runner = asyncio.create_task(self._run(order))
            runner.add_done_callback(functools.partial(self._on_end, order))
        elif order.serial in self._runners:
            self._cancelled[order.serial] = order.time_limit
            if host := self._hosts.get(order.serial):
                host.is_interrupted = order.is_interrupted
            self._runners[order.serial].cancel()

    async def _run(self, order: protocol.Start) -> OwnOutcome:
        def explain(cancellation: BaseException) -> BaseException:
            limit = self._cancelled.get(order.serial)
            return cancellation if limit is None else time_limit_passed(limit)

        envelope = message.decode(bytes(order.message))
        task = self._app.tasks[envelope.task]
        if refusal := mismatch(order, task.spec):
            return refusal
        terms = task, envelope, self._app.conf, self._app.middleware
        with Reporting(self._progress, order.serial) as report:
            runner = asyncio.current_task()
            host = RemoteHost(
                self._send_note,
                order.serial,
                order.crashes,
                order.worker,
                runner,
                order.half_time,
            )
            self._hosts[order.serial] = host
            running_job.set(job_for(order, envelope, report, task, host))
            if task.spec.executor == "loop":
                return await run_coroutine(*terms, order.soft_time_limit, explain)
            context = contextvars.copy_context()
            return await self._threads.run(lambda: context.run(attempts.of_plain_call, *terms))

    def _on_end(self, order: protocol.Start, runner: asyncio.Task[OwnOutcome]) -> None:
        flush_output()
        serial, outcome = order.serial, None if runner.cancelled() else runner.result()
        if isinstance(outcome, final_failure.MayHaveCaught):
            outcome = final_failure.log(
                self._app, order, outcome, lambda: serial not in self._cancelled
            )
        del self._runners[serial]
        self._cancelled.pop(serial, None)
        self._hosts.pop(serial, None)
        self._send_note(protocol.EndNote(serial, outcome))

    def _send_note(self, note: protocol.Note) -> None:
        self._parent.send(message.encode(note), note=True)
