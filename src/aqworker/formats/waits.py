"""What a task tells its worker while it waits for another job."""

from msgspec import Struct

from aqworker.formats.message import Message


class Wait(Struct, frozen=True, gc=False):
    serial: int
    """Tells apart the waits of one process."""
    deployment: str = ""
    """Stands for the job's broker and namespace. The names below mean nothing in any other."""
    id: str = ""
    task: str = ""
    started: bool = False
    """Whether the awaited job is running."""
    endless: bool = False
    """Whether only the job's end can end the wait."""
    queues: frozenset[str] = frozenset()
    """The queues of the job, or of all its steps. Empty if they are not known."""
    limit_key: str | None = None
    knows_limit_key: bool = False
    """Only a handle that comes from the job's enqueue does."""
    sequence: str = ""
    """The awaited job's `full_sequence`, if it has one and its handle knows."""
    is_poll: bool = False
    """Whether the task has only looked at a job that has not started. No end will be told."""


def ids_held_up_by(message: Message) -> list[str]:
    """Return the ids that cannot end before a job does: its own, and those of its workflows."""
    return [message.id, *(flow.id for flow in message.flows or ())]
