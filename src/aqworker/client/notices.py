"""Ending a foreign job in a process that may have no bridge, such as one that purges a queue.

Only a worker of the job's queue can tell its sender. So a notice takes the job's place there: a
message without arguments that runs nothing, and says how the job has ended.
"""

from msgspec.structs import replace

from aqworker.client import lanes
from aqworker.drivers.broker import Outgoing
from aqworker.formats.message import VERSION, Ending, Message, encode
from aqworker.formats.records import Failure, JobState, Record, record_of


def is_notice(message: Message) -> bool:
    return message.foreign is not None and message.foreign.ending is not None


def notice_of(job: Message, queue: str, state: JobState, failure: Failure) -> Outgoing:
    """A notice's own notice says what the first one did."""
    assert job.foreign is not None
    ending = job.foreign.ending or Ending(state is JobState.REVOKED, failure.type, failure.message)
    notice = Message(VERSION, id=job.id, task=job.task, token=job.token, sent=job.sent)
    notice.tracked, notice.foreign = False, replace(job.foreign, ending=ending)
    return Outgoing(lanes.lane(queue, lanes.INLINE), encode(notice))


def record_in(message: Message) -> Record | None:
    """Return the final record that a message reports, if it is a notice."""
    if message.foreign is None or (ending := message.foreign.ending) is None:
        return None
    state = JobState.REVOKED if ending.is_revoked else JobState.FAILURE
    return record_of(message, state, failure=Failure(ending.type, ending.message))
