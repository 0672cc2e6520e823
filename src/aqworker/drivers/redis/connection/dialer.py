"""Opening redis-py connections to the servers of one URL."""

import dataclasses
import math
import re
import time
from collections.abc import Callable
from typing import Any

from redis.asyncio import connection as redis_py
from redis.exceptions import RedisError, ResponseError

from aqworker.config.credentials import LOGIN_INTERVAL, Login
from aqworker.config.urls import Server, Url
from aqworker.drivers.liveness.login import Access
from aqworker.drivers.redis.connection.options import read_options
from aqworker.drivers.redis.connection.refusals import explain_handshake
from aqworker.drivers.redis.connection.replies import Replies
from aqworker.drivers.redis.scripts import Word
from aqworker.errors import ImproperlyConfigured
from aqworker.runtime.forks import keep_from_forks

Remap = Callable[[tuple[str, int]], tuple[str, int]]


_PASSED_ON = ("path", "client_name", "socket_keepalive", "socket_read_size")
_NAME_MISMATCHES = (62, 64)  # OpenSSL's codes, for a host name and for an IP address


class _Parser(redis_py.DefaultParser):  # type: ignore[misc, valid-type]
    parse_error = ResponseError  # with all the server's words, and never as a ConnectionError


class Socket(redis_py.AbstractConnection):
    """A redis-py connection that many callers can share. Only this module uses its insides."""

    fits = 1_000_000  # none of the server's limits can be set below 1 MiB
    """The longest word that the server is known to take. It may hang up on a longer one."""
    is_logged_out = False
    _reader: Any
    _writer: Any
    replies: Replies
    """Set by `listen`."""

    @property
    def is_usable(self) -> bool:
        return not (self.replies.ended.done() or self._writer.is_closing() or self.is_logged_out)

    async def ask(self, *command: Word) -> Any:
        await self.send_command(*command)
        return await self.read_response()

    def listen(self, on_reply: Callable[[Any], None]) -> None:
        """Take the reading over from redis-py. After this, `ask` cannot be used."""
        self.replies = Replies(on_reply, self._socket_read_size)
        if self._reader.at_eof() or self._writer.is_closing():
            return self.replies.eof_received()
        transport = self._writer.transport
        transport.pause_reading()  # uvloop looks at the kind of protocol only as it starts to read
        transport.set_protocol(self.replies)
        transport.resume_reading()
        return None

    def write(self, data: bytes) -> None:
        """Unlike `send_packed_command`, this needs no task and never reconnects."""
        if not self._writer.is_closing():
            self._writer.write(data)

    def abort(self) -> None:
        """Unlike a plain close, this discards unsent commands and waits for no silent server."""
        if self.is_connected:
            self._writer.transport.abort()
            self._reader = self._writer = None

    async def disconnect(self, *args: object, **kwargs: object) -> None:
        self.abort()

    async def on_connect_check_health(self, check_health: bool = True) -> None:
        keep_from_forks(self._writer.get_extra_info("socket").fileno())
        await super().on_connect_check_health(check_health)
        if not self.password:  # so that no task goes to something that is not Redis
            await self.ask("PING")


class _UnixSocket(Socket, redis_py.UnixDomainSocketConnection):
    pass


class _TcpSocket(Socket, redis_py.Connection):
    def __init__(self, tls: dict[str, object], **options: Any) -> None:
        super().__init__(**options)
        self._tls = tls

    def _connection_arguments(self) -> dict[str, object]:
        return {**super()._connection_arguments(), **self._tls}


class Dialer:
    def __init__(self, url: Url, remap: Remap | None = None) -> None:
        self.url = url
        self.access = Access()
        self.login_interval = LOGIN_INTERVAL
        self._remap = remap
        self._options = options = read_options(url)
        self.db: int = options.get("db", 0)
        self.health_check_interval: float = options.get("health_check_interval") or math.inf

    async def login(self) -> Login:
        asked_at, login = time.monotonic(), await self.url.login()
        self.access.login, self.access.asked_at = login, asked_at
        return login

    def reachable(self, announced: Server) -> Server:
        """Return the address at which this host reaches a server that another one has named."""
        if self._remap is not None:
            try:
                host, port = self._remap(announced)
                self.access.addresses[str(announced)] = Server(str(host), int(port))
            except Exception as error:
                raise ImproperlyConfigured(
                    f"redis_address_remap must return (host, port), but for {announced}: {error!r}"
                ) from error
        return self.access.addresses.get(str(announced), announced)

    async def open(self, server: Server, listens: bool = False) -> Socket:
        """Connect and log in. Raises a RedisError, or an AqworkerError if the server refuses."""
        login = await self.login()
        options: dict[str, Any] = {
            **{name: self._options[name] for name in _PASSED_ON if name in self._options},
            "db": self.db,
            "username": login.username if login.password else None,
            "password": login.password,
            # Only in RESP3 can a subscriber log in again. None falls back if a server lacks it.
            "protocol": None if listens and self.url.credentials else 2,
            "parser_class": _Parser,
            "driver_info": None,  # or it sends CLIENT SETINFO, which an ACL logs as a violation
            "socket_timeout": None,  # ours count only the time in which the loop turns
            "socket_connect_timeout": None,
        }
        names = self._certificate_names(server)
        while True:
            tls = {"ssl": self._options["ssl"], "server_hostname": names.pop(0)} if names else {}
            socket = (
                _UnixSocket(**options)
                if "path" in options
                else _TcpSocket(tls, host=server.host, port=server.port, **options)
            )
            try:
                await socket.connect_check_health(retry_socket_connect=False)
            except ResponseError as refusal:
                raise explain_handshake(self.url, str(refusal), login) from None
            except RedisError as error:
                if not names or getattr(error.__cause__, "verify_code", 0) not in _NAME_MISMATCHES:
                    raise
            else:
                return socket

    def _certificate_names(self, server: Server) -> list[str]:
        """Nodes announce IP addresses, while their certificates have a name from the URL."""
        if self._options["ssl"] is None:
            return []
        others = [] if server in self.url.servers else self.url.servers
        names = dict.fromkeys(each.host for each in (server, *others))
        return sorted(names, key=lambda name: bool(re.fullmatch(r"[\d.]+|.*:.*", name)))


class SentinelDialer(Dialer):
    """Sentinels have no databases, and the primary's password is not theirs to see."""

    def __init__(self, url: Url) -> None:
        super().__init__(dataclasses.replace(url, credentials=None))
        self.db = 0

    async def login(self) -> Login:
        get = self._options.get
        return Login(get("sentinel_username", ""), get("sentinel_password", ""))
