"""Writes stored deployments: `python -m tests.formats.additions.write_samples FOLDER`.

Samples that a release has shipped never change. Run this for a new folder when a layout changes.
Expiries are moved on by a century. Run it with the clock set back some years, so that the tests
prove that nothing in a sample expires.
"""

import asyncio
import contextlib
import gzip
import json
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import aiormq
import asyncpg
import redis

from aqworker import Debounce, JobState, group
from aqworker.drivers.broker import Lane, Outgoing
from tests.formats.additions.shop import make_shop
from tests.support.postgres import PostgresServer
from tests.support.processes import ROOT
from tests.support.servers import RabbitServer, RedisServer
from tests.support.waiting import until_letters, until_state, until_stats, until_waiting_for

CENTURY = 100 * 365 * 86400
LASTING = {"result_expires": CENTURY, "dead_letter_expires": CENTURY}


async def send_low(app):
    body = b'{"v":1,"id":"low","task":"note","args":["low"],"tracked":false,"priority":-1}'
    await app.backend().broker.publish_all([Outgoing(Lane("default", "inline-low-1"), body)])


async def use_the_store(app):
    """Leave something of each feature, and return the ids that could not be chosen."""
    note, fragile, order, nap, listen, limited = map(
        app.tasks.get, ["note", "fragile", "order", "nap", "listen", "limited"]
    )
    async with app.worker(queues=["default"], hostname="w1@shop"):
        await until_waiting_for(await order.options(id="order").enqueue(), "shipped")
        await (await note.options(id="large").enqueue("large " * 400)).result(20)
        await (await note.options(id="once", unique="key", unique_for="7d").enqueue("once")).result(
            20
        )
        failed = await note.call("ada").then(fragile).then(note).enqueue()
        await until_letters(app)
        for id, duration in {"long nap": "36000d", "short nap": "5s"}.items():
            await until_state(await nap.options(id=id).enqueue(duration), JobState.WAITING)

    first = note.options(queue="idle")
    members = group(note.call("member"), fragile.call("member"), return_exceptions=True)
    forked = await first.call("before the fork").then(members).enqueue()
    signalled = await first.call("before the signal").then(listen).enqueue()
    await signalled.signal("go", "early")

    await app.queues.pause("billing")
    for number in range(3):
        await note.options(queue="billing", ordered_by="ada").enqueue(f"ordered {number}")
        await note.options(queue="billing", fair_by=str(number % 2)).enqueue(f"fair {number}")
        await note.options(queue="billing", debounce=Debounce("doc", wait=2)).enqueue(
            f"burst {number}"
        )
        await limited.options(queue="billing").enqueue(f"limited {number}")
    await app.schedules.save("daily", note.call("daily"), cron="0 9 * * *", tz="Asia/Tokyo")
    await app.schedules.save("often", note.call("often").then(fragile), every="5m", grace=60)
    await send_low(app)
    return {"failed": failed.id, "forked": forked.id, "signalled": signalled.id}


async def write_sqlite(folder):
    path = folder / "queue.db"
    async with make_shop([], False, broker=f"sqlite:///{path}", **LASTING) as app:
        ids = await use_the_store(app)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("DELETE FROM broadcasts")
        for (table,) in db.execute(
            "SELECT m.name FROM sqlite_master m, pragma_table_info(m.name) c"
            " WHERE m.type = 'table' AND c.name = 'expires'"
        ).fetchall():
            db.execute(f"UPDATE {table} SET expires = expires + ?", [CENTURY])
        db.execute("VACUUM")
    return path.read_bytes(), ids


async def write_redis(folder):
    with RedisServer(folder, "--rdbcompression", "no") as server:
        async with make_shop([], False, broker=server.url, **LASTING) as app:
            ids = await use_the_store(app)
        with redis.Redis.from_url(server.url) as client:
            for key in client.keys("*"):
                if key.startswith((b"aq:pulses:", b"aq:roster:")):
                    client.delete(key)
                elif (ttl := client.ttl(key)) > 0:
                    client.expire(key, ttl + CENTURY)
                if key.startswith(b"aq:journals:{all}:journal:"):
                    numbers, rest = client.hget(key, "head").split(b"\n", 1)
                    counts, expires = numbers.rsplit(b" ", 1)
                    later = int(expires) + CENTURY * 1000
                    client.hset(key, "head", b"%b %d\n%b" % (counts, later, rest))
                if key.startswith(b"aq:claims:"):
                    for member in client.zrange(key, 0, -1):
                        client.zincrby(key, CENTURY * 1000, member)
            client.save()
    return (folder / "dump.rdb").read_bytes(), ids


async def write_postgres(folder):
    with PostgresServer(folder) as server:
        async with make_shop([], False, broker=server.url, **LASTING) as app:
            ids, note = await use_the_store(app), app.tasks["note"]
            db = await asyncpg.connect(server.url)
            async with db.transaction():
                keyed = note.options(fair_by="bob")
                await note.options(transaction=db, ordered_by="bob").enqueue("from the outbox")
                fan_in = group(keyed.call("staged 1"), note.call("staged 2")).then(
                    note.call("staged")
                )
                await fan_in.options(transaction=db).enqueue()
                await app.schedules.save("staged", note.call("staged"), every="1h", transaction=db)
            await db.close()
        server.call("DELETE FROM aqworker.broadcasts")
        for (table,) in server.call(
            "SELECT table_name FROM information_schema.columns JOIN information_schema.tables"
            " USING (table_schema, table_name) WHERE table_type = 'BASE TABLE'"
            " AND (table_schema, column_name) = ('aqworker', 'expires')"
        ):
            server.call(f"UPDATE aqworker.{table} SET expires = expires + interval '100 years'")
        command = [Path(server.psql).with_name("pg_dump"), "--inserts", "--no-owner", server.url]
        dump = subprocess.run(command, check=True, capture_output=True).stdout
    # Lines that begin with a backslash are for psql alone.
    lines = [line for line in dump.splitlines(keepends=True) if not line.startswith(b"\\")]
    return b"".join(lines), ids


async def take_all(url, queue):
    messages = []
    async with aiormq.connect(url) as connection:
        channel = await connection.channel()
        while (got := await channel.basic_get(queue, no_ack=True)).delivery_tag:
            properties = got.header.properties
            message = {"body": got.body.decode(), "expiration": properties.expiration}
            message |= {"exchange": got.exchange, "routing_key": got.routing_key}
            headers = {k: v for k, v in (properties.headers or {}).items() if k[:2] != "x-"}
            messages.append(message | {"headers": headers})
    return messages


async def write_rabbitmq(folder):
    """With no store. The server's files are not portable, so this lists what it holds."""
    with RabbitServer(folder) as server:
        settings = {"worker_revoke_expires": CENTURY, "dead_letter_expires": "3000d"}
        async with make_shop([], False, broker=server.url, **settings) as app:
            note = app.tasks["note"]
            async with app.worker(queues=["default"], hostname="w1@shop"):
                await app.tasks["fragile"].enqueue("ada")
                await until_letters(app)
                await until_stats(app, unacked=0)
            await (await note.enqueue("revoked")).revoke()
            await note.enqueue("queued")
            await send_low(app)
            await app.backend().broker.note_queues(["celery.mail"])
            await note.options(queue="idle", countdown=3.2).enqueue("purged")
            await app.queues.purge("idle")
        delayed = await take_all(server.url, "aq.delay-05")
        assert delayed, "its delay ran out too soon. Try again"
        server.ctl("export_definitions", path := folder / "definitions.json")
        definitions = json.loads(path.read_text())
        kept = {name: definitions[name] for name in ("exchanges", "queues", "bindings")}
        for queue in kept["queues"]:
            name = queue["name"]
            queue["messages"] = (
                delayed if name == "aq.delay-05" else await take_all(server.url, name)
            )
    return json.dumps(kept).encode(), {}


WRITERS = {
    "queue.db": write_sqlite,
    "dump.rdb": write_redis,
    "postgres.sql": write_postgres,
    "rabbitmq.json": write_rabbitmq,
}


async def main(target):
    ids = {}
    for name, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as folder:
            content, ids[name] = await write(Path(folder))
        for private in (folder, str(ROOT), sys.base_prefix, f"@{socket.gethostname()}"):
            assert private.encode() not in content, f"{name} mentions {private}"
        (target / f"{name}.gz").write_bytes(gzip.compress(content, mtime=0))
    (target / "ids.json").write_text(json.dumps(ids, indent=1) + "\n")


if __name__ == "__main__":
    with mock.patch("traceback.format_exception", return_value=["Traceback, with no paths\n"]):
        asyncio.run(main(Path(sys.argv[1])))
