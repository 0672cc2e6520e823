"""What a task tells its worker while it waits for another job."""

from msgspec import Struct

from aqworker.formats.message import Message


class Wait(Struct, frozen=True, gc=False):
    serial: int
    """Tells apart the waits of one process."""
    id: str
    task: str
    started: bool
    """Whether the awaited job is running."""
    endless: bool
    """Whether only the job's end can end the wait."""
    queue: str | None = None
    """The job's queue and `limit_key` are known only to a handle that comes from its enqueue."""
    limit_key: str | None = None


def ids_held_up_by(message: Message) -> list[str]:
    """Return the ids that cannot end before a job does: its own, and those of its workflows."""
    return [message.id, *(flow.id for flow in message.flows or ())]
