"""The ACL in docs/brokers.md is enough for every feature, and has no right to spare."""

import asyncio
import re
import shlex

import pytest

from aqworker import (
    App,
    AqworkerError,
    Debounce,
    Limit,
    RateLimited,
    Retry,
    TaskFailed,
    current_job,
    group,
)
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Lane
from aqworker.drivers.history import Query
from aqworker.drivers.journals import (
    NO_QUEUE,
    EncodedEntry,
    JournalWriter,
    PostTerms,
    Suspension,
    Woken,
)
from aqworker.drivers.parked import ParkedJob
from aqworker.drivers.redis.broker.layout import LUA
from aqworker.drivers.redis.scripts import load_folder
from aqworker.drivers.redis.store import store, waitlists
from aqworker.drivers.timetable import ScheduleChange
from tests.support import processes
from tests.support.redis_monitor import watching
from tests.support.servers import RedisServer, SlottedRedis
from tests.support.waiting import lines, results, until, until_letters, until_stats

PAGE = (processes.ROOT / "docs/brokers.md").read_text()
(_COMMAND,) = re.findall(r"^\$ redis-cli (ACL SETUSER .*?[^\\])$", PAGE, re.MULTILINE | re.DOTALL)
SET_USER = shlex.split(_COMMAND.replace("\\\n", ""))


def url_for(server, *changes):
    server.call(*SET_USER, *changes)
    return server.url.replace("//", "//aqworker:PASSWORD@")


def rights_with(case):
    (cell,) = re.findall(rf"^\| [^|]*{case}[^|]* \| `('?\+.*)` \|$", PAGE, re.MULTILINE)
    return shlex.split(cell.replace("\\|", "|"))


async def use_tasks(app):
    @app.task(retry=Retry(2, backoff=0), acks_late=False)
    async def second_try(number: int) -> int:
        assert current_job().attempt == 2
        return number

    @app.task(queue="other")
    async def total(numbers: list[int]) -> int:
        return sum(numbers)

    async with app.worker(queues=["default", "other"]), app.events.subscribe(enable=True) as events:
        jobs = await app.enqueue_many(map(second_try.call, range(10)))
        assert await results(jobs) == list(range(10))
        assert await (await total.options(countdown=0.05, unique="a").enqueue([1])).result(20) == 1
        flow = await group(second_try.call(1), second_try.call(2)).then(total).enqueue()
        assert await flow.result(20) == 3
        assert await (await group(total.call([1]), total.call([2])).enqueue()).result(20) == [1, 2]
        assert await asyncio.wait_for(anext(events), 20)

        later = await total.options(countdown="1h", id="later").enqueue([])
        (scheduled,) = (await app.control.inspect(timeout=20).scheduled()).values()
        assert [each["request"]["id"] for each in scheduled] == ["later"]
        await later.revoke()
        assert await app.control.ping(timeout=20)


async def use_dead_letters(app):
    @app.task
    async def fail() -> None:
        raise OSError

    async with app.worker():
        job = await fail.enqueue()
        with pytest.raises(TaskFailed):
            await job.result(20)
        await job.forget()
        (letter,) = await until_letters(app)
        assert await app.backend().broker.newest_dead("default")
        await app.dead_letters.replay(letter.id)
        await until_letters(app)
        assert await app.dead_letters.discard_all() == 1


async def use_history(app):
    """Not through `app.jobs.list`, which tries SCAN in case an earlier release has left records."""
    store, broker = app.backend().store, app.backend().broker
    sleep = app.task(asyncio.sleep, name="sleep")
    async with app.worker():
        await (await sleep.enqueue(0, "x" * 2000)).result(20)
    waiting = await sleep.options(queue="unserved").enqueue(0)
    assert (await store.history.scan(Query(), None, 1)).records[0].id == waiting.id
    assert (await app.queues.stats())["unserved"].ready == 1
    assert await broker.heads("unserved", ["inline"])
    assert await store.waitlists.sample("unserved", 1) == []
    assert [page async for page in broker.scan_due([Lane("unserved", "inline")])]
    await app.queues.purge("unserved")


async def use_rare_requests(app):
    """A worker makes these after an early ack or a missed start, and with too many revocations."""
    backend = Backend(app.conf)
    await backend.broker.bury("default", b"letter")
    assert await backend.store.revoked_among(["key"]) == set()
    await backend.store.prolong(60, [], ["join"])
    assert await backend.store.waitlists.book_start("limit", "", 0.001) == 0
    await backend.close()


async def use_journals(app):
    journals, run = app.backend().store.journals, JournalWriter("job", 0, 0, "run")
    await journals.open("key", run, 60, create=True)
    await journals.append("key", run, [EncodedEntry("a", b"entry")])
    await journals.emit("key", run, 0, [b"item"])
    await journals.suspend("key", run, 1, Suspension("default", b"", 60, ["tag"]), 60)
    assert await journals.entries("key", 0) + await journals.items("key", 0) == [b"entry", b"item"]
    await journals.wake(["tag"])
    await journals.post("key", EncodedEntry("b", b""), PostTerms(60, 9, 99), 60)
    await journals.dismiss(await journals.suspended("default"))
    await journals.hand_over("key", "job", "next", 60)
    await journals.end("key", "next", 60, keep_entries=False)
    await journals.forget_items("key", "next")
    assert (await journals.head("key")).ended
    await journals.remind(Woken("reminder", "job", 0, NO_QUEUE, b""), 60)
    assert (await journals.take_due(60))[0] == []


async def use_limits_and_purge(app):
    gate = asyncio.Event()

    @app.task(limit=Limit(concurrency=1, rate="1000/s"))
    async def single() -> None:
        await gate.wait()

    async with app.worker():
        first = await single.enqueue()
        await until_stats(app, unacked=1, ready=0)
        await app.enqueue_many([single.call(), single.options(unique="b").call()])
        await until_stats(app, ready=2)
        await single.options(queue="idle").enqueue()
        assert await app.queues.purge("default", "idle", "other") == 4
        second = await single.enqueue()
        await until_stats(app, ready=1)
        gate.set()
        await results([first, second])
    assert "idle" not in await app.queues.names()


async def use_waitlists(app):
    refusals = [RateLimited(0.01)]

    @app.task(limit=Limit(rate="1000/s"), acks_late=False)
    async def call(number: int) -> int:
        if refusals:
            raise refusals.pop()
        await current_job().sleep("nap", 0.01)
        return number

    store, news = app.backend().store, asyncio.Event()
    stop_watching = store.waitlists.watch("default", news.set)
    async with app.worker():
        ordered = call.options(ordered_by="key", fair_by="tenant")
        assert await results([await ordered.enqueue(number) for number in (1, 2)]) == [1, 2]
        news.clear()
        burst = [await call.options(debounce=Debounce("key", "1h")).enqueue(n) for n in (1, 2)]
        await asyncio.wait_for(news.wait(), 20)
        (scheduled,) = (await app.control.inspect(timeout=20).scheduled()).values()
        assert [each["request"]["id"] for each in scheduled] == [burst[1].id]
        await burst[0].revoke()
        await until_stats(app, ready=0, unacked=0, delayed=0)
    stop_watching()
    assert await store.parked.first() == []
    await store.parked.remove([ParkedJob("gate", "ticket", "default", b"")])


async def use_schedules(app):
    ticks = []

    @app.task
    async def tick(kind: str) -> None:
        ticks.append(kind)

    async def has_advanced():
        """That follows the sending of every tick that is due, by when some may have run."""
        (row,) = await app.backend().store.timetable.read(["saved"])
        return row.position.last

    app.schedule("often", tick.call("declared"), every=0.1)
    await app.schedules.save("saved", tick.call("saved"), every=0.1)
    async with app.worker(), app.scheduler():
        await until(lambda: min(ticks.count("declared"), ticks.count("saved")) > 1)
        await until(has_advanced)
    assert [each.name for each in await app.schedules.list()] == ["saved"]
    assert await app.backend().store.timetable.apply([ScheduleChange("saved", id="staged")]) == [
        True
    ]


async def lose_a_worker(app, url, folder):
    """It dies with a task and that task's permit, and another worker gets both."""
    log, gate = folder / "log", folder / "gate"
    env = processes.environment(broker_url=url, worker_lease=2) | {"LIMITS": "1"}
    start = ["-A", processes.CLUSTER, "run", "-c", 1, "--coroutines", 4]
    workers = [processes.WorkerProcess(start, folder / "doomed.log", env)]
    try:
        jobs = [await app.send("pair", [log, gate]) for _ in range(3)]
        await until(lambda: len(lines(log)) >= 2, 40)
        workers.append(processes.WorkerProcess(start, folder / "heir.log", env))
        await workers[1].logs("\nready\n")
        workers[0].kill_with_descendants()
        gate.touch()
        await results(jobs, 60)
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.slow
@pytest.mark.parametrize("server_kind", [RedisServer, SlottedRedis])
async def test_every_feature_works_with_the_documented_rights(server_kind, tmp_path):
    with server_kind(tmp_path / "redis") as server, watching(server) as watch:
        url = url_for(server)
        for use in (
            use_tasks,
            use_dead_letters,
            use_history,
            use_limits_and_purge,
            use_waitlists,
            use_schedules,
            use_rare_requests,
            use_journals,
        ):
            async with App(broker=url, worker_shutdown_timeout=20) as app:
                await use(app)
        async with App(broker=url) as app:
            await lose_a_worker(app, url, tmp_path)
        assert server.call("ACL", "LOG") == []

    if server_kind is RedisServer:
        rights = {word[1:] for word in SET_USER if word.startswith("+")}
        assert rights - watch.commands == set()
        folders = [
            LUA,
            store._LUA,
            waitlists._LUA,
            *(load_folder(f"store/lua{each}") for each in ("/history", "/journals", "/timetable")),
        ]
        scripts = [each for folder in folders for each in folder.items()]
        unused = {name for name, script in scripts if script.decode() not in watch.scripts}
        # The first two run under another digest, as leases. The last is for a sharded server.
        assert unused == {"renew", "roster", "enqueue"}


async def run_a_task(url, **settings):
    app = App(broker=url, **settings)
    task = app.task(asyncio.sleep, name="sleep")
    async with app, app.worker():
        await (await task.enqueue(0)).result(20)


async def test_a_database_a_client_name_and_a_replica_need_only_their_own_rights(own_redis):
    server = own_redis("--repl-diskless-sync-delay", 0)
    replica = own_redis("--replicaof", "127.0.0.1", server.port)
    await until(lambda: replica.call("INFO", "replication")["master_link_status"] == "up")
    server.call("SET", "streaming", 1)  # which begins up to a second after the link is up
    await until(lambda: replica.call("GET", "streaming"))
    more = [
        right for case in ("database", "client_name", "Replicas") for right in rights_with(case)
    ]
    url = url_for(server, *more).removesuffix("0") + "3?client_name=shop"
    await run_a_task(url, redis_min_replicas=1)
    assert server.call("ACL", "LOG") == []


async def test_a_cluster_needs_only_its_own_rights(redis_cluster):
    for node in redis_cluster.nodes:
        url_for(node, *rights_with("Redis Cluster"))
    await run_a_task(redis_cluster.url.replace("//", "//aqworker:PASSWORD@"))
    assert [node.call("ACL", "LOG") for node in redis_cluster.nodes] == [[]] * 3


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("-evalsha", "evalsha"),
        ("-xadd", "xadd"),
        ("-xpending", "xpending"),
        ("-hset", "hset"),
        ("-sadd", "sadd"),
        ("-get", "get"),
        ("resetkeys", "aq:"),
        ("resetchannels", "aq:"),
    ],
)
async def test_the_error_names_a_missing_right(own_redis, change, named):
    with pytest.raises(AqworkerError, match=rf"(?i)\b{named}"):
        await run_a_task(url_for(own_redis(), change), broker_connection_timeout=2)
