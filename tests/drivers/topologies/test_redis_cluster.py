import asyncio
from contextlib import AsyncExitStack

import pytest
from redis.crc import key_slot

from aqworker import App, ImproperlyConfigured, Limit, Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Lane, Outgoing, Replace
from aqworker.errors import PermanentRefusal
from tests.support.drivers import consuming, publish, take
from tests.support.topologies import RedisCluster
from tests.support.waiting import results, until, until_stats

QUEUES = ("default", "cpu", "reports", "beacons")


async def move_slot(cluster, tag, first=None, meanwhile=None):
    """Move a slot to another primary, key by key, and return that primary."""
    slot, source = key_slot(tag.encode()), cluster.owner(tag)
    target = next(node for node in cluster.nodes if node is not source)
    target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.call("CLUSTER", "MYID"))
    source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target.call("CLUSTER", "MYID"))
    if first:
        source.call("MIGRATE", "127.0.0.1", target.port, first, 0, 5000)
        await meanwhile()
    while keys := source.call("CLUSTER", "GETKEYSINSLOT", slot, 1):
        source.call("MIGRATE", "127.0.0.1", target.port, keys[0], 0, 5000)
        await asyncio.sleep(0.05)  # so that commands meet each stage of the move
    for node in (target, source):
        node.call("CLUSTER", "SETSLOT", slot, "NODE", target.call("CLUSTER", "MYID"))
    return target


async def test_queues_spread_over_three_primaries_and_outlive_one(
    tmp_path, tls, workload, assert_whole
):
    with RedisCluster(tmp_path, replicas=True, tls=tls) as cluster:
        assert len({cluster.owner(queue) for queue in QUEUES}) == 3
        ledger, traffic = await workload(broker_url=cluster.url)
        producing = asyncio.create_task(traffic.produce_until(4000))
        await until(lambda: ledger.accepted > 1000)
        victim = cluster.owner("")  # which also carries the broadcasts
        victim.kill()
        await until(lambda: cluster.owner("") is not victim, 40)
        await producing
        await asyncio.to_thread(victim.start)
        await assert_whole(ledger)


async def test_a_busy_queue_moves_to_another_primary(tmp_path, workload, assert_whole):
    with RedisCluster(tmp_path) as cluster:
        ledger, traffic = await workload(broker_url=cluster.url)
        producing = asyncio.create_task(traffic.produce_until(3000))
        await until(lambda: ledger.accepted > 500)
        target = await move_slot(cluster, "default")
        await producing
        await assert_whole(ledger)
        assert target.call("EXISTS", "aq:{default}:inline:leases")


async def test_a_limit_of_one_holds_while_its_slot_moves(tmp_path):
    gate, running, most, sending = asyncio.Event(), set(), [], []
    with RedisCluster(tmp_path) as cluster:
        app = App(broker=cluster.url)

        @app.task(limit=Limit(concurrency=1))
        async def single(number: int) -> int:
            running.add(number)
            most.append(len(running))
            await gate.wait()
            await asyncio.sleep(0.01)
            running.remove(number)
            return number

        async def contend():
            """The new primary now knows the worker, but not the permit that it holds."""
            sending.append(asyncio.create_task(app.enqueue_many(map(single.call, range(20, 40)))))
            await until(lambda: redirections() > before + 5)
            gate.set()

        def redirections():
            errors = cluster.owner("all").call("INFO", "errorstats")
            return sum(each["count"] for name, each in errors.items() if "NOSCRIPT" not in name)

        async with app, app.worker():
            jobs = await app.enqueue_many(map(single.call, range(20)))
            await until(lambda: running)
            before = redirections()
            await move_slot(cluster, "all", "aq:waitlists:{all}:owners", contend)
            jobs += await sending[0]
            await until(lambda: len(most) > 3)
            await move_slot(cluster, "all")  # now with waiters, and with permits changing hands
            assert await results(jobs, 60) == list(range(40))
            await until_stats(app, ready=0, unacked=0, delayed=0)
    assert most == [1] * 40


async def test_a_plain_url_to_a_node_names_the_right_one(redis_cluster):
    with pytest.raises(ImproperlyConfigured, match=r"Write redis\+cluster://"):
        async with App(broker=redis_cluster.nodes[0].url).worker():
            pass


async def test_a_step_that_is_refused_does_not_double_its_neighbours(redis_cluster):
    redis_cluster.owner("taken").call("SET", "refused:{taken}:inline", "taken", "EX", 60)
    async with App(broker=redis_cluster.url, namespace="refused") as app:
        step = app.task(asyncio.sleep, name="sleep")
        for queue in ("free", "taken") * 10:
            last = await step.call(0, 0).then(step.options(queue=queue)).enqueue()

        async def is_refused():
            return (await last.status()).failure

        async with app.worker(queues=["default"]):
            await until(is_refused)
    assert redis_cluster.owner("free").call("XLEN", "refused:{free}:inline") == 10


async def test_a_refused_successor_does_not_double_the_others_of_its_delivery(redis_cluster):
    redis_cluster.owner("taken").call("SET", "several:{taken}:inline", "taken", "EX", 60)
    backend = Backend(Settings(broker_url=redis_cluster.url, namespace="several"))
    action = Replace([Outgoing(Lane(queue, "inline"), b"") for queue in ("free", "taken")])
    async with AsyncExitStack() as stack:
        stack.push_async_callback(backend.close)
        await publish(backend.broker, b"first")
        consumer = await stack.enter_async_context(consuming(backend.broker))
        (delivery,) = await take(consumer, 1)
        with pytest.raises(PermanentRefusal):
            await consumer.settle([(delivery, action)])
        assert consumer.unsent(delivery, action) == action.successors[1:]
        redis_cluster.owner("taken").call("DEL", "several:{taken}:inline")
        assert await consumer.settle([(delivery, action)]) == [True]
    for queue in ("free", "taken"):
        assert redis_cluster.owner(queue).call("XLEN", f"several:{{{queue}}}:inline") == 1
