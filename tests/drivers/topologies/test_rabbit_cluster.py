import asyncio

from benchmarks.chaos import tasks
from tests.support.topologies import RabbitCluster
from tests.support.waiting import until


async def test_nothing_is_lost_when_the_queues_leader_is_killed(
    tmp_path, tls, redis_server, workload, assert_whole
):
    with RabbitCluster(tmp_path, tls=tls) as cluster:
        ledger, traffic = await workload(
            broker_url=";".join(cluster.urls), store_url=redis_server.url
        )
        await ledger.until_started(tasks.beacon.options(countdown=3.2).call())
        leader = await asyncio.to_thread(cluster.leader, "aq.default.inline")
        assert leader is cluster.nodes[0]  # to which every client is connected, too
        producing = asyncio.create_task(traffic.produce_until(3000))
        await until(lambda: ledger.accepted > 1000, 60)
        await asyncio.to_thread(leader.kill)
        await producing
        assert await asyncio.to_thread(cluster.leader, "aq.default.inline") is not leader
        for number in range(20):
            assert await (await tasks.triple.enqueue(number)).result(40) == 3 * number

        if cluster.holds_delays_for_a_dead_node:
            await asyncio.to_thread(leader.start)
        await assert_whole(ledger)
