"""One connection to the server. No other module of the driver uses asyncpg's insides."""

import asyncio
import struct
from typing import Any

import asyncpg
from asyncpg import connect_utils

from aqworker.runtime.forks import keep_from_forks
from aqworker.runtime.green import native
from aqworker.runtime.timing import mark_retrieved, spawn

_ARRAYS = {1000: 16, 1001: 17, 1005: 21, 1007: 23, 1016: 20, 1022: 701, 1185: 1184}
"""The fixed ids of the arrays of boolean, bytea, the integers, float8 and timestamptz, and of their
elements. asyncpg would ask the server about each, on every connection."""

_SETTINGS = {
    "lock_timeout": "'0'",
    "jit": "'off'",
    "search_path": "'pg_catalog, pg_temp'",
    "synchronous_commit": "replace(current_setting('synchronous_commit'), 'off', 'on')",
}
"""What a statement needs, whatever the role's or the database's defaults. The values are SQL."""
_SESSION_SETTINGS = {
    "default_transaction_isolation": "'read committed'",
    "idle_in_transaction_session_timeout": "'0'",
    "tcp_keepalives_idle": "'60'",  # so that the server soon forgets a host that has died
    "tcp_keepalives_interval": "'10'",
}
_TIMEOUTS_SINCE = {"idle_session_timeout": 14, "transaction_timeout": 17}
_LONGEST_TIMEOUT = 2**31 - 1
_SYNC, _READY = b"S\0\0\0\4", b"Z\0\0\0\5I"


class _QuietHandshake(connect_utils.TLSUpgradeProto):
    """If `connect` is cancelled as the socket opens, asyncpg leaves an error for asyncio to log."""

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        mark_retrieved(self.on_data)


connect_utils.TLSUpgradeProto = _QuietHandshake  # type: ignore[misc]


class _HiddenSync(asyncio.Protocol):
    """Sends a Sync, and keeps the answer to it from asyncpg, which does not expect one."""

    def __init__(self, transport: Any) -> None:
        self._transport, self._asyncpg, self._received = transport, transport.get_protocol(), b""
        if not transport.is_closing():
            transport.set_protocol(self)
            transport.write(_SYNC)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if _READY in self._received:
            self._transport.set_protocol(self._asyncpg)
            self._asyncpg.data_received(self._received.replace(_READY, b"", 1))

    def resume_writing(self) -> None:
        self._asyncpg.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._asyncpg.data_received(self._received)  # which may say why
        self._asyncpg.connection_lost(exc)


class Link(asyncpg.Connection):
    """Runs each statement at READ COMMITTED and commits it durably, whatever the role's defaults.

    A direct connection keeps those settings, and its prepared statements, in its session. Behind a
    pooler each statement is sent whole, after its settings, in one transaction and one round trip.
    """

    is_pooled = True
    """Until `set_up` has shown that the server's session is ours alone."""
    used_at = 0.0
    _preamble = b""
    _transport: Any
    _server_caps: Any
    _protocol: Any
    _stmt_cache: Any

    async def set_up(self, time_limit: float, assume_pooler: bool) -> bool:
        """Say whether the server takes writes. It will end any statement after `time_limit`."""
        keep_from_forks(fd := self._transport.get_extra_info("socket").fileno())
        self._poll = native("select", "poll")()
        self._poll.register(fd, native("select", "POLLIN"))
        # Or asyncpg would turn `jit` off to look up a type, in a session that may be another's.
        self._server_caps = self._server_caps._replace(jit=False)
        self.get_settings().register_data_types(map(_array_type, _ARRAYS))

        version, limit = self.get_server_version().major, min(time_limit * 1000, _LONGEST_TIMEOUT)
        settings = _SETTINGS | {"statement_timeout": f"'{limit:.0f}'"}
        settings |= {name: "'0'" for name, since in _TIMEOUTS_SINCE.items() if version >= since}
        self._preamble = _unsynced("SET transaction_isolation = 'read committed'")
        self._preamble += _unsynced(_applying(settings, is_local=True))
        query = "SELECT pg_backend_pid(), current_setting('transaction_read_only')"
        [(pid, read_only)] = await self.fetch(query)
        # A pooler makes up the process id that it gives a client at login.
        if pid == self.get_server_pid() and not assume_pooler:
            self.is_pooled = False
            await self.execute(_applying(settings | _SESSION_SETTINGS, is_local=False))
        return bool(read_only == "off")

    @property
    def is_usable(self) -> bool:
        """Whether an idle link is still open. The event loop may not have seen it close yet."""
        return not (self.is_closed() or self._poll.poll(0))

    @property
    def peer(self) -> str | None:
        """The server's IP address, or None on a Unix socket."""
        address = self._transport.get_extra_info("peername")
        return address[0] if isinstance(address, tuple) else None

    async def _get_statement(self, query: str, timeout: float | None, **options: Any) -> Any:
        describe = super()._get_statement  # type: ignore[misc]
        if not self.is_pooled:
            return await describe(query, timeout, **options)
        key = (query, self._protocol.get_record_class(), options.get("ignore_custom_codec", False))
        if (statement := self._stmt_cache.get(key)) is None:
            # asyncpg describes a statement with no Sync, which would keep the pooler's session
            # until our loop next turns. These two run one straight after the other.
            describing = spawn(describe(query, timeout, **options | {"named": ""}))
            asyncio.get_running_loop().call_soon(_HiddenSync, self._transport)
            (statement := await describing).mark_unprepared()
        self._transport.write(self._preamble)
        return statement

    def _cancel_current_command(self, sent: asyncio.Future[None], *more: object) -> None:
        """A cancel request can crash PgBouncer, or reach the next client of the server's session.

        So behind a pooler the statement runs to its end, or to its time limit.
        """
        if self.is_pooled:
            sent.set_result(None)
        else:
            super()._cancel_current_command(sent, *more)  # type: ignore[misc]


def _applying(settings: dict[str, str], is_local: bool) -> str:
    """Return a statement with no rows. SET LOCAL would log a warning, since we send no BEGIN."""
    calls = (f"set_config('{name}', {value}, {is_local})" for name, value in settings.items())
    return f"SELECT WHERE concat({', '.join(calls)}) IS NULL"


def _unsynced(statement: str) -> bytes:
    """Return Parse, Bind and Execute but no Sync, so the next statement joins the transaction."""
    bodies = {b"P": b"\0%b\0\0\0" % statement.encode(), b"B": bytes(8), b"E": bytes(5)}
    return b"".join(kind + struct.pack("!i", 4 + len(body)) + body for kind, body in bodies.items())


def _array_type(oid: int) -> dict[str, object]:
    known = {"oid": oid, "elemtype": _ARRAYS[oid], "elemdelim": b",", "ns": "pg_catalog"}
    return known | {"name": "array"} | dict.fromkeys(["range_subtype", "attrtypoids", "basetype"])
