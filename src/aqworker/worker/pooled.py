"""Running tasks in the process pool: the worker's side."""

import dataclasses
import functools
import logging
import sys
from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from aqworker import names
from aqworker.errors import ImproperlyConfigured
from aqworker.message import encode
from aqworker.pool.pool import ProcessPool
from aqworker.pool.process import ChildDied
from aqworker.records import Failure
from aqworker.settings import Settings
from aqworker.tasks import Task
from aqworker.worker import protocol
from aqworker.worker.executors import Begin
from aqworker.worker.logs import all_loggers
from aqworker.worker.outcomes import Crashed, Outcome
from aqworker.worker.runs import Run


class PoolExecutor:
    def __init__(
        self, app_name: str, tasks: Sequence[Task[..., Any]], settings: Settings, size: int
    ) -> None:
        setup = encode(_setup(app_name, tasks, settings))
        on_note = functools.partial(_on_note, None)
        self.pool = ProcessPool(size, "aqworker.worker.child:serve", setup, on_note)

    async def execute(self, run: Run, begin: Begin) -> Outcome:
        child = await self.pool.acquire()
        child.on_note = functools.partial(_on_note, run)
        delivery = run.reservation.delivery
        request = protocol.Request(Raw(delivery.body), delivery.lane.queue, begin(run))
        try:
            return protocol.decode_outcome(await child.ask(encode(request)))
        except ChildDied as death:
            return Crashed(Failure("WorkerLost", f"its pool process {death}"))
        except BaseException:
            child.kill()
            raise
        finally:
            self.pool.release(child)


def _on_note(run: Run | None, body: bytes) -> None:
    note = protocol.decode_note(body)
    if isinstance(note, protocol.LogNote):
        record = logging.makeLogRecord(note.record)
        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            logger.handle(record)
    elif run is not None:
        run.set_progress(note.progress)


def _setup(app_name: str, tasks: Sequence[Task[..., Any]], settings: Settings) -> protocol.Setup:
    modules = [*settings.imports, *(task.function.__module__ for task in tasks)]
    script = None
    if "__main__" in modules and sys.modules["__main__"].__spec__ is None:
        script = getattr(sys.modules["__main__"], "__file__", None)
        if script is None or script == "<stdin>":
            raise ImproperlyConfigured(
                "a pool process cannot import tasks that were typed in. "
                "Move them to a module, or give them executor='thread'"
            )
    return protocol.Setup(
        app=app_name,
        tasks=[task.name for task in tasks],
        modules=list(dict.fromkeys(map(names.importable_name, modules))),
        main=names.importable_name("__main__") if "__main__" in modules else None,
        script=script,
        settings=dataclasses.asdict(settings)
        | {"broker_url": settings.broker_url or str(settings.broker)},
        log_levels={logger.name: logger.level for logger in all_loggers()},
    )
