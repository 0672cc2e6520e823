"""Making dead letters."""

import time

from aqworker.drivers.broker import Broker
from aqworker.errors import TooLargeForServer
from aqworker.formats.letters import (
    VERSION,
    DeadLetterHeader,
    DeathReason,
    encode_letter,
    shrink_letter,
)
from aqworker.formats.message import Message
from aqworker.formats.records import Failure


def new_letter(
    id: str, message: Message | None, body: bytes, reason: DeathReason, failure: Failure
) -> bytes:
    """`message` is what `body` decodes to, if it can be decoded."""
    header = DeadLetterHeader(v=VERSION, id=id, reason=reason, failure=failure, died=time.time())
    if message is not None:
        header.task, header.attempt, header.hidden = message.task, message.attempt, message.hidden
    return encode_letter(header, body)


async def bury(broker: Broker, queue: str, letter: bytes) -> None:
    """Add a dead letter, in a smaller form if need be."""
    try:
        await broker.bury(queue, letter)
    except TooLargeForServer:
        if (smaller := shrink_letter(letter)) is None:
            raise
        await bury(broker, queue, smaller)
