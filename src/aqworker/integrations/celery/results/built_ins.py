"""The tasks that every Celery worker has, for a queue that no Celery worker serves any more."""

from typing import Any

from celery.exceptions import NotRegistered

from aqworker.calls import Call, TaskRef
from aqworker.client import lanes
from aqworker.client.options import NO_OPTIONS
from aqworker.client.plans import Plan
from aqworker.client.tracking import require_success
from aqworker.context import current_job
from aqworker.formats.codec import encode_untyped
from aqworker.formats.message import new_id
from aqworker.formats.records import JobState
from aqworker.integrations.celery.jobs import NO_REQUEST
from aqworker.integrations.celery.results.exceptions import exception_for
from aqworker.integrations.celery.results.values import value_of
from aqworker.registry import TaskSet

CHORD_UNLOCK = "celery.chord_unlock"
BACKEND_CLEANUP = "celery.backend_cleanup"
BACKEND_TASKS = (CHORD_UNLOCK, BACKEND_CLEANUP)
MAPS = ("celery.map", "celery.starmap", "celery.chunks")

TASKS = TaskSet()
# Their arguments are those of other tasks, which may be hidden.
_OPTIONS: Any = {"hide_arguments": True, "acks_late": True}


@TASKS.task(name=CHORD_UNLOCK, **_OPTIONS)
async def chord_unlock(group_id: str, callback: dict[str, Any], *rest: Any, **options: Any) -> None:
    """All of its work is in Celery's backend, and is done when the job is answered."""


@TASKS.task(name=BACKEND_CLEANUP, **_OPTIONS)
async def backend_cleanup() -> None:
    """Like `chord_unlock`, its work is done when the job is answered."""


@TASKS.task(name="celery.accumulate", **_OPTIONS)
async def accumulate(*values: Any, index: int | None = None, **options: Any) -> Any:
    return values if index is None else values[index]


@TASKS.task(name="celery.map", **_OPTIONS)
async def map_items(task: dict[str, Any], it: list[Any]) -> Any:
    return [await _run(task["task"], [item]) for item in it]


@TASKS.task(name="celery.starmap", **_OPTIONS)
async def map_arguments(task: dict[str, Any], it: list[Any]) -> Any:
    """`chunks` arrives as a group of these."""
    return [await _run(task["task"], list(item)) for item in it]


@TASKS.task(name="celery.chunks", **_OPTIONS)
async def chunks(task: dict[str, Any], it: list[Any], n: int) -> Any:
    """Only a sender by name uses this. Its result is what a group of chunks would give."""
    return [await map_arguments.function(task, it[at : at + n]) for at in range(0, len(it), n)]


async def _run(name: str, args: list[Any]) -> Any:
    """Each call is a job, so it has its task's executor, limits and retries."""
    parent = current_job()
    own = parent._task._ref()  # type: ignore[attr-defined]
    client = own.client
    if (codec := own.find_codec(name)) is None:
        raise NotRegistered(name)
    ref = TaskRef(
        client, own.find_codec, name, lanes.INLINE, None, False, None, codec.hides_arguments
    )
    arguments = encode_untyped(name, args, {}, client.settings.max_message_size)
    call: Call[Any] = Call(ref, arguments, NO_OPTIONS)
    draft = call._draft(new_id())
    # It stays in this queue, which a worker is known to consume.
    draft.lane = lanes.lane(parent.queue, lanes.INLINE)
    draft.message.priority, draft.message.foreign = 0, NO_REQUEST
    await client.send(Plan([draft]), deferrable=False)
    record = await call._job(draft)._end(None)
    if record.state is JobState.FAILURE and record.failure:
        error, traceback = exception_for(draft.message, record.failure)
        error.add_note(f"\nIn {name}:\n{traceback.rstrip()}")
        raise error
    return value_of(require_success(record).result)
