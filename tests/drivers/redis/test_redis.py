import asyncio
import json
import logging

import pytest
import redis

from aqworker import App, EnqueueFailed, ImproperlyConfigured, group
from aqworker.drivers.store import Entry
from aqworker.errors import BrokerUnavailable
from tests.support.drivers import bodies, consuming, publish, take
from tests.support.proxy import Proxy
from tests.support.waiting import results, until, until_letters, until_resumed, until_stats

pytestmark = [pytest.mark.on("redis"), pytest.mark.slow]


def app_on(url, **settings):
    app = App(broker=url, **settings)

    @app.task
    async def double(x: int) -> int:
        return 2 * x

    return app, double


async def test_an_entry_with_foreign_fields_is_set_aside_whole(app, conf, raw_redis):
    stream = f"{conf['namespace']}:{{default}}:inline"
    raw_redis.xadd(stream, {"m": "half", "other": b"\xff"})
    async with app.worker():
        (letter,) = await until_letters(app)
    assert letter.reason == "undecodable"
    assert [field.encode("latin-1") for field in json.loads(letter.body)] == [
        b"m",
        b"half",
        b"other",
        b"\xff",
    ]


async def test_a_worker_carries_on_after_a_flush_of_data_and_scripts(conf, raw_redis):
    app, double = app_on(conf["broker_url"], worker_lease=1)
    async with app, app.worker():
        assert await (await double.enqueue(1)).result(10) == 2
        raw_redis.flushall()
        raw_redis.script_flush()
        assert await results(
            [await double.enqueue(2), await double.options(countdown=0.1).enqueue(3)]
        ) == [4, 6]


async def test_a_read_whose_reply_was_lost_strands_nothing(proxy, make_backend, redis_server):
    direct = make_backend(broker_url=redis_server.url).broker
    async with consuming(make_backend().broker) as consumer:
        await publish(direct, b"warm-up")
        await take(consumer, 1)
        proxy.swallow(requests=False)
        await publish(direct, b"unseen")
        reading = asyncio.create_task(take(consumer, 1))

        async def is_read():
            return (await direct.depth("jobs", ["inline"])).unacked == 2

        await until(is_read)
        proxy.cut()
        with pytest.raises(BrokerUnavailable):
            await reading

        async def again():
            try:
                return await take(consumer, 1)
            except BrokerUnavailable:
                return None

        taken = await until(again)
    assert (bodies(taken), taken[0].crashes) == ([b"unseen"], 0)


async def test_workers_and_their_tasks_leave_nothing_behind(conf, raw_redis):
    raw_redis.flushall()  # tests of other brokers use this server too, and leave their keys
    app, double = app_on(conf["broker_url"], result_expires=0.5)
    async with app:
        for _ in range(3):
            async with app.worker():
                await app.enqueue_many(double.call(n) for n in range(200))
                await until_stats(app, ready=0, unacked=0)
    await until(lambda: raw_redis.keys("*") in ([], [b"aq:queues"]))


async def test_databases_on_one_server_do_not_hear_each_others_results(conf):
    (first, one), (second, two) = (app_on(conf["broker_url"][:-1] + db) for db in "12")
    async with first, second, second.worker():
        waiting = asyncio.create_task((await one.options(id="same").enqueue(1)).result(20))
        assert await (await two.options(id="same").enqueue(50)).result(10) == 100
        async with first.worker():
            assert await waiting == 2


async def test_a_stream_deleted_under_a_worker_is_read_from_its_start(app, double, conf, raw_redis):
    async with app.worker():
        for number in range(3):
            assert await (await double.enqueue(number)).result(20) == 2 * number
            assert raw_redis.delete(f"{conf['namespace']}:{{default}}:inline")


async def test_a_key_of_another_type_is_reported_once(app, double, conf, raw_redis):
    raw_redis.set(f"{conf['namespace']}:{{default}}:inline", "taken")
    with pytest.raises(EnqueueFailed, match=r"{default}:inline'.* exists with another type"):
        await double.enqueue(1)
    with pytest.raises(BrokerUnavailable, match=r"{default}:inline'.* exists with another type"):
        async with app.worker():
            pass


async def test_a_step_waits_for_as_long_as_its_queues_key_is_taken(
    app, double, conf, raw_redis, caplog
):
    raw_redis.set(key := f"{conf['namespace']}:{{other}}:inline", "taken")
    async with app.worker():
        job = await double.call(1).then(double.options(queue="other")).enqueue()
        await until(lambda: key in caplog.text)
        raw_redis.delete(key)
        async with app.worker(queues=["other"]):
            assert await job.result(20) == 4


async def test_a_worker_that_is_pointed_at_a_replica_says_so_and_ends(own_redis, kind):
    app, _ = app_on(own_redis("--replicaof", "127.0.0.1", own_redis().port).url)
    with pytest.raises(BrokerUnavailable, match="read only replica"):
        async with app.worker():
            pass


@pytest.mark.parametrize(
    ("role", "policy"),
    [("broker", "allkeys-lru"), ("broker", "volatile-ttl"), ("store", "allkeys-lfu")],
)
async def test_a_worker_refuses_an_eviction_policy_that_loses_work(own_redis, conf, role, policy):
    app, double = app_on(conf["broker_url"], namespace=conf["namespace"])
    app.conf.update(**{f"{role}_url": own_redis("--maxmemory-policy", policy).url})
    with pytest.raises(ImproperlyConfigured, match=f"{policy}.*broker_allow_eviction"):
        async with app.worker():
            pass
    app.conf.broker_allow_eviction = True
    async with app, app.worker():
        assert await (await double.enqueue(1)).result(10) == 2


async def test_a_full_redis_refuses_an_enqueue_clearly_and_the_next_one_works(own_redis, kind):
    server = own_redis()
    app, double = app_on(server.url)
    with redis.Redis.from_url(server.url) as admin:
        async with app:
            admin.config_set("maxmemory", 1)
            with pytest.raises(EnqueueFailed, match=r"maxmemory.*not enqueued") as caught:
                await double.enqueue(1)
            assert not caught.value.outcome_unknown
            admin.config_set("maxmemory", 0)
            await double.enqueue(1)
            await until_stats(app, ready=1)


async def test_a_password_is_read_right_and_a_wrong_one_is_named_but_not_shown(own_redis, kind):
    server = own_redis("--requirepass", "p@ss/w#rd")
    async with App(broker=server.url.replace("//", "//:p@ss%2Fw%23rd@")):
        pass
    with pytest.raises(ImproperlyConfigured, match="password") as caught:
        async with App(broker=server.url.replace("//", "//:hunter2@")):
            pass
    assert "hunter2" not in str(caught.value)


async def test_a_unix_socket_works(own_redis, tmp_path_factory, kind):
    path = tmp_path_factory.mktemp("s") / "r.sock"
    own_redis("--unixsocket", path)
    app, double = app_on(f"unix://{path}?db=3")
    async with app, app.worker():
        assert await (await double.enqueue(4)).result(10) == 8


async def test_everything_resumes_after_three_quick_restarts(own_redis, kind):
    server = own_redis("--appendonly", "yes", "--appendfsync", "always")
    app, double = app_on(server.url)
    gate, runs = asyncio.Event(), []

    @app.task
    async def slow() -> str:
        runs.append(1)
        await gate.wait()
        return "done"

    async with app, app.worker(worker_heartbeat_interval=0.1), app.events.subscribe() as events:
        waiting = asyncio.create_task((await slow.enqueue()).result(30))
        delayed = await double.options(countdown=0.5).enqueue(2)
        await until(lambda: runs)
        for _ in range(3):
            await asyncio.to_thread(server.restart)
        gate.set()
        assert (await waiting, await delayed.result(30), runs) == ("done", 4, [1])
        await until_resumed(app, events)


async def test_work_that_the_server_has_forgotten_is_done_again(own_redis, kind):
    server = own_redis()
    app, double = app_on(server.url)

    @app.task
    async def total(numbers: list[int]) -> int:
        return sum(numbers)

    job = await group(double.call(1), double.call(2)).then(total).enqueue()
    server.call("SAVE")
    async with app, app.worker():
        assert await job.result(20) == 6
        await until_stats(app, unacked=0)
        await asyncio.to_thread(server.restart)  # as a replica that was behind would come up
        assert await job.result(20) == 6


async def test_no_password_is_logged_even_when_it_is_wrong(own_redis, kind, caplog):
    server = own_redis("--requirepass", "hunter2")
    app, double = app_on(server.url.replace("//", "//:hunter2@"))
    with caplog.at_level(logging.DEBUG):
        async with app, app.worker(worker_lease=0.8):
            assert await (await double.enqueue(2)).result(20) == 4
            await asyncio.to_thread(server.restart)
            await until(lambda: "connected again" in caplog.text)
        with pytest.raises(ImproperlyConfigured) as caught:
            async with App(broker=server.url.replace("//", "//:hunter23@")):
                pass
    assert "hunter2" not in caplog.text + str(caught.value)


@pytest.mark.parametrize(
    "query", ["/99", "/0?no_such_option=1", "/0?socket_timeout=soon", "/0?retry=3"]
)
async def test_a_bad_database_or_option_is_a_configuration_error(conf, query):
    with pytest.raises(ImproperlyConfigured):
        async with App(broker=conf["broker_url"].removesuffix("/0") + query):
            pass


async def test_a_new_worker_drains_a_full_redis(own_redis, kind):
    server = own_redis()
    app, double = app_on(server.url)
    async with app:
        jobs = [await double.options(countdown=delay).enqueue(1) for delay in (0, 0.1)]
        failing = await app.send("unknown")
        with redis.Redis.from_url(server.url) as admin:
            admin.config_set("maxmemory", 1)
        async with app.worker(task_unknown_grace=0):
            assert await results(jobs) == [2, 2]
            assert [letter.id for letter in await until_letters(app)] == [failing.id]


async def test_a_full_redis_takes_a_claim_but_no_job_with_a_chosen_id(own_redis, kind):
    server = own_redis()
    app, double = app_on(server.url)
    async with app:
        store = app.backend().store
        with redis.Redis.from_url(server.url) as admin:
            admin.config_set("maxmemory", 1)
            assert await store.claim(Entry("copy", "a1", 1, False, 60, b"")) is None
            assert await store.claim(Entry("copy", "b2", 2, False, 60, b"")) == 1
            with pytest.raises(EnqueueFailed, match="maxmemory"):
                await double.options(id="chosen").enqueue(1)
            admin.config_set("maxmemory", 0)
        await double.options(id="chosen").enqueue(1)


async def test_a_worker_runs_under_an_acl_without_the_dangerous_commands(own_redis, kind, caplog):
    server = own_redis("--user", *["default", "on", "nopass", "~*", "&*", "+@all", "-@dangerous"])
    app, double = app_on(server.url)
    async with app, app.worker():
        assert await (await double.enqueue(1)).result(10) == 2
    assert "could not check that maxmemory-policy" in caplog.text


async def until_replicated(primary, replica):
    await until(lambda: replica.call("INFO", "replication")["master_link_status"] == "up")
    primary.call("SET", "streaming", 1)
    await until(lambda: replica.call("GET", "streaming"))


async def test_an_enqueue_can_wait_for_a_replica(own_redis, kind):
    primary = own_redis("--repl-diskless-sync-delay", 0)
    app, double = app_on(primary.url, redis_min_replicas=1, broker_connection_timeout=1)
    async with app:
        with pytest.raises(EnqueueFailed, match="only 0 did") as caught:
            await double.enqueue(1)
        assert caught.value.outcome_unknown
        replica = own_redis("--replicaof", "127.0.0.1", primary.port)
        await until_replicated(primary, replica)
        await double.enqueue(2)
        assert replica.call("XLEN", "aq:{default}:inline") == 2


async def test_a_demoted_primary_is_left_for_whatever_its_address_leads_to(own_redis, kind):
    old = own_redis("--repl-diskless-sync-delay", 0)
    new = own_redis("--replicaof", "127.0.0.1", old.port, "--repl-diskless-sync-delay", 0)
    await until_replicated(old, new)
    async with Proxy(old.url) as address:
        app, double = app_on(address.url, worker_lease=1)
        direct, _ = app_on(new.url)
        async with app, direct, app.worker():
            assert await (await double.enqueue(1)).result(10) == 2
            new.call("REPLICAOF", "NO", "ONE")
            address.upstream = new.port  # as a name in DNS would change, with the sockets left open
            old.call("REPLICAOF", "127.0.0.1", new.port)
            assert await (await direct.send(double.name, [2])).result(20) == 4
            await until(direct.control.ping)


async def test_no_command_walks_the_keyspace(own_redis, kind):
    server = own_redis()
    app, double = app_on(server.url)
    async with app, app.worker():
        await (await double.enqueue(1)).result(10)
        await double.options(countdown=60).enqueue(1)
        await app.control.inspect().scheduled()
        await asyncio.gather(app.queues.stats(), app.dead_letters.list(), app.control.purge())
    used = server.call("INFO", "commandstats").keys()
    assert "cmdstat_xadd" in used
    assert not used & {"cmdstat_keys", "cmdstat_scan", "cmdstat_randomkey"}


async def test_a_password_that_is_changed_stops_the_worker_with_one_message(own_redis, kind):
    server = own_redis()
    app, _ = app_on(server.url)

    async def work():
        async with app.worker() as worker:
            with redis.Redis.from_url(server.url) as admin:
                admin.config_set("requirepass", "other")
                admin.client_kill_filter(skipme=True)
            await worker.wait()

    with pytest.raises(ImproperlyConfigured, match=r"(?i)authentic"):
        await asyncio.wait_for(work(), 30)
