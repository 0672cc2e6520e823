"""Redis Sentinel: one primary at a time, which the sentinels name."""

import asyncio

from aqworker.connections.redis.connection import RedisConnection
from aqworker.connections.redis.directory import Claim, Directory
from aqworker.connections.redis.line import Guide, Line, Place, Refused
from aqworker.errors import ImproperlyConfigured
from aqworker.urls import Server


class SentinelConnection(RedisConnection):
    async def close(self) -> None:
        await super().close()
        await self._sentinels.close()

    def _make_guide(self) -> Guide:
        # The primary's password is not sent to the sentinels, which have one of their own or none.
        self._sentinels = _Sentinels(self._options, self._options.sentinel_login, self._timeout)
        return self._sentinels


class _Sentinels(Directory[Server]):
    def place(self) -> Place | None:
        return None if (primary := self.known()) is None else Place(primary)

    async def locate(self) -> Place:
        return Place(await self.current())

    async def _ask(self, line: Line, server: Server) -> Claim[Server]:
        service = self._url.service
        address, details = await asyncio.gather(
            line.call(("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)),
            line.call(("SENTINEL", "MASTER", service)),
            return_exceptions=True,
        )
        if isinstance(address, Refused) and "unknown command" in address.text:
            raise ImproperlyConfigured(f"cannot use {self._url}: {server} is not a sentinel")
        if isinstance(address, BaseException):
            raise address
        if address is None:
            raise ImproperlyConfigured(f"cannot use {self._url}: no sentinel watches {service!r}")
        # An ACL may withhold the details.
        epoch = (
            0 if isinstance(details, BaseException) else details[details.index(b"config-epoch") + 1]
        )
        return Claim(int(epoch), Server(address[0].decode(), int(address[1])))
