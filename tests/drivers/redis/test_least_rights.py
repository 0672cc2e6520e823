"""The ACL in docs/brokers.md is enough for every feature, and has no right to spare."""

import asyncio
import re
import shlex

import pytest

from aqworker import App, AqworkerError, Limit, Retry, TaskFailed, current_job, group
from aqworker.drivers.backend import Backend
from aqworker.drivers.redis.broker.layout import LUA
from aqworker.drivers.redis.scripts import load_folder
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

        later = await total.options(countdown=60, id="later").enqueue([])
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
        await app.dead_letters.replay(letter.id)
        await until_letters(app)
        assert await app.dead_letters.discard_all() == 1


async def use_rare_requests(app):
    """A worker makes these after an early ack, and when it has too many revocations to keep."""
    backend = Backend(app.conf)
    await backend.broker.bury("default", b"letter")
    assert await backend.store.revoked_among(["key"]) == set()
    await backend.close()


async def use_limits_and_purge(app):
    gate = asyncio.Event()

    @app.task(limit=Limit(concurrency=1, rate="1000/s"))
    async def single() -> None:
        await gate.wait()

    async with app.worker():
        first = await single.enqueue()
        await until_stats(app, unacked=1, ready=0)
        await app.enqueue_many([single.call(), single.options(unique="b").call()])
        await until_stats(app, delayed=2)
        await single.options(queue="idle").enqueue()
        assert await app.queues.purge("default", "idle", "other") == 4
        second = await single.enqueue()
        await until_stats(app, delayed=1)
        gate.set()
        await results([first, second])
    assert "idle" not in await app.queues.names()


async def use_schedules(app):
    ticks = []

    @app.task
    async def tick() -> None:
        ticks.append(1)

    app.schedule("often", tick.call(), every=0.1)
    async with app.worker(), app.scheduler():
        await until(lambda: len(ticks) > 1)


async def lose_a_worker(app, url, folder):
    """It dies with a task and that task's permit, and another worker gets both."""
    log, gate = folder / "log", folder / "gate"
    env = processes.environment(broker_url=url, worker_lease=1) | {"LIMITS": "1"}
    start = ["-A", processes.CLUSTER, "run", "-c", 1, "--coroutines", 4]
    workers = [processes.WorkerProcess(start, folder / "doomed.log", env)]
    try:
        jobs = [await app.send("pair", [log, gate]) for _ in range(3)]
        await until(lambda: len(lines(log)) == 2, 40)
        workers.append(processes.WorkerProcess(start, folder / "heir.log", env))
        await workers[1].logs("\nready\n")
        workers[0].kill_with_descendants()
        gate.touch()
        await results(jobs)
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
            use_limits_and_purge,
            use_schedules,
            use_rare_requests,
        ):
            async with App(broker=url, worker_shutdown_timeout=20) as app:
                await use(app)
        async with App(broker=url) as app:
            await lose_a_worker(app, url, tmp_path)
        assert server.call("ACL", "LOG") == []

    if server_kind is RedisServer:
        rights = {word[1:] for word in SET_USER if word.startswith("+")}
        assert rights - watch.commands == set()
        folders = (LUA, load_folder("store/lua"), load_folder("store/lua/gates"))
        scripts = [each for folder in folders for each in folder.items()]
        unused = {name for name, script in scripts if script.decode() not in watch.scripts}
        assert unused == {"renew", "roster", "lease"}  # which run under another digest, as leases


async def run_a_task(url, **settings):
    app = App(broker=url, **settings)
    task = app.task(asyncio.sleep, name="sleep")
    async with app, app.worker():
        await (await task.enqueue(0)).result(20)


async def test_a_database_a_client_name_and_a_replica_need_only_their_own_rights(own_redis):
    server = own_redis("--repl-diskless-sync-delay", 0)
    replica = own_redis("--replicaof", "127.0.0.1", server.port)
    await until(lambda: replica.call("INFO", "replication")["master_link_status"] == "up")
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
