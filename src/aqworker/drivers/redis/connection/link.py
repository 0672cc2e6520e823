"""The link to one Redis server, which connects when it is used and again after it drops."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, cast

import hiredis
from redis.exceptions import RedisError, ResponseError

from aqworker.config.credentials import LOGIN_INTERVAL
from aqworker.config.urls import Server
from aqworker.drivers.redis.connection.dialer import Dialer, Socket
from aqworker.drivers.redis.connection.refusals import CLOSED, explain, explain_unsent, why_broken
from aqworker.drivers.redis.scripts import Command, with_source
from aqworker.errors import AqworkerError, BrokerUnavailable, too_large_for
from aqworker.runtime.timing import Deadline, spawn, stop

logger = logging.getLogger("aqworker")

_Request = tuple[Command, asyncio.Future[Any]]

_WORTH_A_WRITE = 50
"""A command of more words than this keeps the server busy for longer than a write takes."""
_WARM = 0.02
_LONGEST_TICK = 0.25
_READ_AHEAD = 2**15
"""How much beyond a word may be in the server's buffer with it."""
_SIZE_LIMITS = "proto-max-bulk-len and client-query-buffer-limit"
# redis-py's own packer visits each argument in Python first, and a batch has thousands.
_pack = cast(Callable[[Command], bytes], hiredis.pack_command)


class Locator:
    """Says which server a link should lead to. This one always names the same."""

    demotions = 0
    """After each, the same host name may lead to another server, so its links connect again."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def known_server(self) -> Server | None:
        """Return None if it takes `find_server` to tell."""
        return self._server

    async def find_server(self) -> Server:
        return self._server

    def on_unreachable(self) -> None:
        pass

    def on_demoted(self) -> None:
        self.demotions += 1


class Link:
    """The calls of one turn of the event loop leave in one write, in order, and at most once."""

    def __init__(
        self,
        dialer: Dialer,
        locator: Locator,
        timeout: float,
        *,
        blocks_for: float = 0,
        on_connect: Callable[[Socket], Awaitable[None]] | None = None,
        on_message: Callable[[str, bytes], None] | None = None,
        on_lost: Callable[[AqworkerError], None] = lambda error: None,
    ) -> None:
        self.socket: Socket | None = None
        self._dialer, self._locator, self.url = dialer, locator, dialer.url
        self.timeout, self._patience = timeout, timeout + blocks_for
        self._on_connect, self._on_message, self._on_lost = on_connect, on_message, on_lost
        self._loop = asyncio.get_running_loop()
        self._waiting: list[_Request] = []
        self._unanswered: deque[_Request] = deque()
        self._server: Server | None = None
        self._demotions = 0
        self._preparing: asyncio.Task[None] | None = None
        self._socket_tasks: list[asyncio.Task[Any]] = []
        self._watchdog: asyncio.Handle | None = None
        self._closed = False

    @property
    def in_use(self) -> bool:
        return bool(self.socket or self._waiting or self._preparing)

    @property
    def server(self) -> Server | None:
        """Where the link leads, or last led."""
        return self._server or self._locator.known_server()

    def call(self, command: Command) -> asyncio.Future[Any]:
        """Cancelling the future withdraws the command if it has not left, and affects no other."""
        reply = self.queue(command)
        if len(command) > _WORTH_A_WRITE:
            self.hurry()
        return reply

    def queue(self, command: Command) -> asyncio.Future[Any]:
        """Like `call`, but however long the command is, it waits for those that follow it."""
        reply = self._loop.create_future()
        if not self._waiting:
            self._loop.call_soon(self._flush)
        self._waiting.append((command, reply))
        return reply

    def hurry(self) -> None:
        """Write what is waiting now, so that the server works while this turn goes on."""
        # After a quiet spell the loop must first have a turn, to see if the server has hung up.
        if self._quiet_for() < _WARM:
            self._flush()

    def drop(self, reason: str = CLOSED) -> AqworkerError:
        """Cut the socket, and with it whatever the server is still doing for it."""
        for each in filter(None, [*self._socket_tasks, self._watchdog]):
            each.cancel()
        if self.socket is not None:
            self.socket.replies.ended.cancel()
            self.socket.abort()
        self.socket = self._watchdog = None
        error = BrokerUnavailable(f"cannot reach {self.url}: {reason}", outcome_unknown=True)
        _fail(self._unanswered, error)
        return error

    async def close(self) -> None:
        self._closed = True
        self.drop()
        self._flush()
        await stop(self._preparing, *self._socket_tasks)  # meanwhile the loop closes the socket

    def _lose(self, socket: Socket, reason: str) -> None:
        if socket is self.socket:
            self._locator.on_unreachable()
            self._on_lost(self.drop(reason))

    def _socket_to(self, server: Server | None) -> Socket | None:
        is_current = server == self._server and self._demotions == self._locator.demotions
        return self.socket if is_current and self.socket and self.socket.is_usable else None

    def _quiet_for(self) -> float:
        return time.monotonic() - (self.socket.replies.heard_at if self.socket else 0)

    def _needs_health_check(self) -> bool:
        return self._quiet_for() > self._dialer.health_check_interval and not self._unanswered

    def _flush(self) -> None:
        if self._closed:
            _fail(self._waiting, BrokerUnavailable(CLOSED))
        elif self._waiting and self._preparing is None:
            socket = self._socket_to(self._locator.known_server())
            if socket is not None and not self._needs_health_check():
                self._waiting = self._write(socket, self._waiting)
            if self._waiting:
                self._preparing = spawn(self._prepare())

    def _write(self, socket: Socket, requests: list[_Request]) -> list[_Request]:
        """Stop at a request that may not fit, and return it with those that follow it."""
        packed, unsent = [], []
        for index, request in enumerate(requests):
            if request[1].done():
                continue
            try:
                data = _pack(request[0])
            except (TypeError, ValueError) as error:  # it will have no reply to wait for
                request[1].set_exception(error)
                continue
            if len(data) > socket.fits and _longest_word(request) > socket.fits:
                unsent = requests[index:]
                break
            packed.append(data)
            self._unanswered.append(request)
        socket.write(b"".join(packed))
        if self._watchdog is None:
            self._watch(socket)
        return unsent

    def _watch(self, socket: Socket, heard_at: float = 0, silence: float = 0) -> None:
        """Give up on a silent server. As in a `Deadline`, a blocked loop's time does not count."""
        self._watchdog = None
        if heard_at != socket.replies.heard_at:
            heard_at, silence = socket.replies.heard_at, 0
        if self._unanswered and silence >= self._patience:
            self._lose(socket, f"no answer within {self._patience:g} s")
        elif self._unanswered:
            tick = min(_LONGEST_TICK, self._patience / 4)
            self._watchdog = self._loop.call_later(
                tick, self._watch, socket, heard_at, silence + tick
            )

    def _on_reply(self, socket: Socket, reply: Any) -> None:
        if self._on_message is not None and isinstance(reply, list) and reply[0] == b"message":
            self._on_message(reply[1].decode(), reply[2])
        elif not self._unanswered:
            is_refusal = isinstance(reply, ResponseError)  # as of one client too many
            self._lose(socket, str(reply) if is_refusal else "a reply came to no command")
        elif isinstance(reply, ResponseError):
            self._on_refusal(socket, self._unanswered.popleft(), str(reply))
        elif not (future := self._unanswered.popleft()[1]).done():  # or its caller has gone
            future.set_result(reply)

    async def _until_broken(self, socket: Socket) -> None:
        self._lose(socket, why_broken(await socket.replies.ended))

    def _on_refusal(self, socket: Socket, request: _Request, refusal: str) -> None:
        command, reply = request
        if "against a read only replica" in refusal:  # which a script's error may wrap
            self._locator.on_demoted()
        elif refusal.startswith("NOAUTH"):  # the token has expired
            socket.is_logged_out = True
        if refusal.startswith("NOSCRIPT"):
            self._write(socket, [(with_source(command), reply)])
        else:
            _fail([request], explain(self.url, refusal, command))

    async def _prepare(self) -> None:
        """Do what the first waiting request needs before it can leave."""
        try:
            async with Deadline(self.timeout):
                server = await self._locator.find_server()
                if (socket := self._socket_to(server)) and self._needs_health_check():
                    await self._check_health(socket)
                socket = self._socket_to(server) or await self._connect(server)
                if _longest_word(self._waiting[0]) > socket.fits:
                    await self._check_size(self._waiting[0], socket, server)
        except Exception as error:
            self._locator.on_unreachable()
            _fail(self._waiting, explain_unsent(self.url, error, self.timeout))
        finally:
            self._preparing = None
        self._flush()

    async def _connect(self, server: Server) -> Socket:
        if self.socket is not None:
            self._on_lost(self.drop("the connection had to be replaced"))
        demotions = self._locator.demotions
        socket = await self._dialer.open(server, listens=bool(self._on_message))
        if self._on_connect is not None:
            await self._on_connect(socket)  # which closes the socket if it fails
        self.socket, self._server, self._demotions = socket, server, demotions
        socket.listen(functools.partial(self._on_reply, socket))
        self._socket_tasks = [reading := spawn(self._until_broken(socket))]
        reading.add_done_callback(lambda _: self._lose(socket, CLOSED))  # as when the loop ends
        if self.url.credentials:
            self._socket_tasks.append(spawn(self._renew_login(socket)))
        return socket

    async def _check_health(self, socket: Socket) -> None:
        self._write(socket, [(("PING",), pong := self._loop.create_future())])
        with contextlib.suppress(AqworkerError, TimeoutError):
            async with Deadline(self.timeout / 2):
                await pong
        if self._unanswered:
            self._lose(socket, "no answer to a health check")

    async def _check_size(self, request: _Request, socket: Socket, server: Server) -> None:
        """Let a request through or refuse it, by what becomes of a blank word of its size.

        Hosted servers withhold CONFIG. Over one of the limits the server hangs up with no error,
        which could be chance, so it has to do that twice.
        """
        size = _longest_word(request)
        for trial in (size + size // 4, size, size):
            try:
                async with Deadline(self.timeout / 2):
                    spare = await self._dialer.open(server)  # so that no other request is cut off
            except (AqworkerError, OSError):  # it most likely fits, and others wait behind it
                socket.fits = size
                return
            try:
                await spare.ask("EVAL", "return", 0, bytes(trial + _READ_AHEAD))
            except RedisError as error:
                if not isinstance(error, ResponseError) or "Protocol error" in str(error):
                    continue
            finally:
                spare.abort()
            socket.fits = trial
            return
        _fail([request], too_large_for(self.url, size, _SIZE_LIMITS))

    async def _renew_login(self, socket: Socket) -> NoReturn:
        """Hosted servers drop a connection whose token has expired, unless it has sent a newer."""
        while True:
            await asyncio.sleep(self._dialer.login_interval)
            try:
                async with Deadline(LOGIN_INTERVAL):
                    login = await self._dialer.login()
                if (login.username, login.password) != (socket.username or "", socket.password):
                    await self.call(("AUTH", *filter(None, [login.username]), login.password))
                    socket.username, socket.password = login.username, login.password
            except (AqworkerError, TimeoutError) as error:  # the old login may last a while yet
                cause = str(error) or "the credential provider does not answer"
                logger.warning("could not renew the login to %s: %s", self.url, cause)


def _longest_word(request: _Request) -> int:
    return max((len(word) for word in request[0] if isinstance(word, bytes)), default=0)


def _fail(requests: list[_Request] | deque[_Request], error: AqworkerError) -> None:
    for _, reply in requests:
        if not reply.done():
            reply.set_exception(error)
    requests.clear()
