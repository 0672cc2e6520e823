"""A stream with a consumer group, as packed commands on a raw socket."""

import contextlib
import os

import hiredis
import tally

from bare.wire import Pipeline, dial

_pack = hiredis.pack_command
_BATCH = 1000
_READS_AHEAD = 3
"""During a backlog, so that neither a round trip nor the server's own work is waited for."""
_READ = ("XREADGROUP", "GROUP", "g", "c", "COUNT", _BATCH, "BLOCK", 0, "STREAMS", tally.NAME, ">")


class _Sender(Pipeline):
    _reader = hiredis.Reader()

    def data_received(self, data):
        self._reader.feed(data)
        while reply := self._reader.gets():
            assert type(reply) is bytes, reply
            self.unanswered.popleft().set_result(None)


@contextlib.asynccontextmanager
async def connect():
    async with _Sender().over(dial()) as sender:
        yield lambda number: sender.request(_pack(("XADD", tally.NAME, "*", "m", number)))


async def work():
    """It blocks, since it has nothing else to do. The pool's trial gets two such processes."""
    with dial() as connection:
        connection.sendall(_pack(("XGROUP", "CREATE", tally.NAME, "g", 0)))
        assert connection.recv(100) == b"+OK\r\n"
    if tally.WORK == "pooled":
        os.fork()
    connection, read, reads = dial(), _pack(_READ), 1
    connection.sendall(read)
    for reply in _replies(connection):
        if type(reply) is list:
            commands = _run(entries := reply[0][1])
            more = (_READS_AHEAD if len(entries) == _BATCH else 1) - (reads - 1)
            reads += max(0, more) - 1
            connection.sendall(commands + read * more)
        elif isinstance(reply, Exception):
            raise reply


def _run(entries):
    """Return the commands that settle the tasks."""
    tick = tally.tick
    results = {id: tick(int(body)) for id, (_, body) in entries}
    kept = results.items() if tally.KEEP_RESULTS else ()
    commands = [_pack(("SET", id, result, "EX", 86_400)) for id, result in kept]
    commands.append(_pack(("XACK", tally.NAME, "g", *results)))
    commands.append(_pack(("XTRIM", tally.NAME, "MINID", "~", entries[-1][0])))
    return b"".join(commands)


def _replies(connection):
    reader = hiredis.Reader()
    while data := connection.recv(1 << 16):
        reader.feed(data)
        while (reply := reader.gets()) is not False:
            yield reply
