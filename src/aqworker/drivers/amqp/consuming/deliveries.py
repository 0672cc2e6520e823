"""Putting each delivery together from its frames, as the connection reads them."""

from collections.abc import Callable
from typing import Any

import aiormq
from aiormq.abc import DeliveredMessage
from pamqp.commands import Basic
from pamqp.header import ContentHeader

Receive = Callable[[int, dict[str, Any] | None, bytes], None]
"""Takes a delivery's tag, headers and body."""


class Deliveries:
    """Takes a channel's deliveries before they enter its queue of frames. Other frames go on.

    aiormq would pass them through that queue, and then start an asyncio task for each delivery.
    That costs about as much as all that the worker does for a task.
    """

    def __init__(self, channel: aiormq.Channel) -> None:
        self._channel = channel
        self._receivers: dict[str, Receive] = {}
        self._deliver: Any = None
        """The first frame of the delivery that is being read. Its header and body follow it."""
        self._headers: dict[str, Any] | None = None
        self._parts: list[bytes] = []
        self._missing = 0
        self._pass_on = channel.frames.put
        vars(channel.frames)["put"] = self._on_frame

    async def consume(self, queue: str, consumer_tag: str, receive: Receive) -> None:
        live = self._channel.consumers
        self._receivers = {tag: each for tag, each in self._receivers.items() if tag in live}
        self._receivers[consumer_tag] = receive

        async def on_message(message: DeliveredMessage) -> None:
            """In case a release of aiormq fills its queue in another way."""
            hand_over(message, receive)

        await self._channel.basic_consume(queue, on_message, consumer_tag=consumer_tag)

    async def _on_frame(self, item: tuple[int, Any]) -> None:
        frame = item[1]
        if (deliver := self._deliver) is None:
            if type(frame) is Basic.Deliver:
                self._deliver = frame
            else:
                await self._pass_on(item)
            return
        if type(frame) is ContentHeader:
            self._headers, self._missing = frame.properties.headers, frame.body_size
        else:
            self._parts.append(frame.value)
            self._missing -= len(frame.value)
        if self._missing <= 0:
            body, self._deliver, self._parts = b"".join(self._parts), None, []
            if deliver.consumer_tag in self._channel.consumers and not self._channel.is_closed:
                self._receivers[deliver.consumer_tag](deliver.delivery_tag, self._headers, body)


def hand_over(message: DeliveredMessage, receive: Receive) -> None:
    receive(message.delivery_tag or 0, message.header.properties.headers, message.body)
