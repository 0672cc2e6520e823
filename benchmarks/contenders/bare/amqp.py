"""A quorum queue with confirms, as frames on a raw socket. pamqp packs only the handshake."""

import contextlib
import struct

import tally
from pamqp import frame
from pamqp.commands import Basic, Channel, Confirm, Connection, Queue
from pamqp.header import ProtocolHeader

from bare.wire import Pipeline, dial

_HEAD = struct.Struct(">BHI")
"""A frame's type, channel and size."""
_HEADER, _BODY, _END = 2, 3, b"\xce"
_ACK = struct.pack(">I", Basic.Ack.index)
_PUBLISH = frame.marshal(Basic.Publish(routing_key=tally.NAME), 1)
_PERSISTENT = struct.pack(">HB", Basic.Properties.flags["delivery_mode"], 2)
_CONTENT = (
    _HEAD.pack(_HEADER, 1, 15)
    + struct.pack(">HHQ", Basic.frame_id, 0, 8)
    + _PERSISTENT
    + _END
    + _HEAD.pack(_BODY, 1, 8)
)
"""All that comes between the method and a body of eight bytes."""
_PREFETCH, _ACK_EVERY = 2000, 250


def _open(*methods):
    """Return a connection whose first channel has the queue, and has then sent `methods`."""
    connection = dial()

    def ask(channel, *requests):
        connection.sendall(b"".join(frame.marshal(each, channel) for each in requests))
        assert connection.recv(1 << 16)

    ask(0, ProtocolHeader())
    ask(0, Connection.StartOk(response="\0guest\0guest"))
    ask(0, Connection.TuneOk(channel_max=1, frame_max=1 << 17), Connection.Open())
    declare = Queue.Declare(queue=tally.NAME, durable=True, arguments={"x-queue-type": "quorum"})
    for method in (Channel.Open(), declare, *methods):
        ask(1, method)
    return connection


def _split(data):
    """Return the type and payload of each whole frame, and the bytes that are left."""
    frames, at = [], 0
    while at + _HEAD.size <= len(data):
        kind, _, size = _HEAD.unpack_from(data, at)
        if (end := at + _HEAD.size + size) >= len(data):
            break
        frames.append((kind, data[at + _HEAD.size : end]))
        at = end + 1
    return frames, data[at:]


class _Sender(Pipeline):
    _left, _confirmed = b"", 0

    def data_received(self, data):
        """One queue confirms its messages in order."""
        frames, self._left = _split(self._left + data)
        for _, method in frames:
            assert method.startswith(_ACK), method
            for _ in range(self._confirmed, tag := int.from_bytes(method[4:12])):
                self.unanswered.popleft().set_result(None)
            self._confirmed = tag


@contextlib.asynccontextmanager
async def connect():
    async with _Sender().over(_open(Confirm.Select())) as sender:
        yield lambda number: sender.request(_PUBLISH + _CONTENT + number.to_bytes(8) + _END)


async def work():
    """It blocks, since it has nothing else to do."""
    connection, left, tag = _open(Basic.Qos(prefetch_count=_PREFETCH)), b"", 0
    connection.sendall(frame.marshal(Basic.Consume(queue=tally.NAME), 1))
    while data := connection.recv(1 << 16):
        frames, left = _split(left + data)
        for kind, payload in frames:
            if kind == _BODY:
                tally.tick(int.from_bytes(payload))
                if (tag := tag + 1) % _ACK_EVERY == 0:
                    connection.sendall(frame.marshal(Basic.Ack(tag, multiple=True), 1))
