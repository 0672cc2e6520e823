"""The two places in which a lane's messages wait, as sources for a scan."""

from aqworker.drivers.broker import Lane
from aqworker.drivers.redis.broker.layout import LUA, Layout, body_of
from aqworker.drivers.redis.connection import RedisConnection
from aqworker.drivers.scans import Listed, MessageState, ScanPosition, ScanRequest

_PREFIX = 24
_MAX_SEQUENCE = 2**64 - 1


class LaneSources:
    def __init__(self, redis: RedisConnection, layout: Layout, lane: Lane) -> None:
        self._redis = redis
        self._keys = layout.lane(lane)
        self._queue = lane.queue

    async def stream(self, span: ScanRequest) -> list[Listed]:
        time, serial = span.in_ticks(1000)
        args = (f"{max(0, time)}-{min(serial, _MAX_SEQUENCE)}", span.most, span.max_bytes)
        page = []
        for id, fields, is_held in await self._redis.run(LUA["entries"], [self._keys.stream], args):
            time, serial = map(int, id.split(b"-"))
            standing = MessageState.HELD if is_held else MessageState.READY
            page.append(
                Listed(ScanPosition(time / 1000, serial), self._queue, body_of(fields), standing)
            )
        return page

    async def delayed_set(self, span: ScanRequest) -> list[Listed]:
        """A message stays there after it is due, until a worker moves it to the stream."""
        time, serial = span.in_ticks(1000)
        args = (int(span.due), time, f"{serial:0{_PREFIX}x}", span.most, span.max_bytes)
        standing = MessageState.READY if span.due else MessageState.DELAYED
        return [
            Listed(
                ScanPosition(due / 1000, _serial_of(member)),
                self._queue,
                member[_PREFIX:],
                standing,
            )
            for due, member in await self._redis.run(LUA["delayed"], [self._keys.delayed], args)
        ]


def _serial_of(member: bytes) -> int:
    return int(member[:_PREFIX], 16)
