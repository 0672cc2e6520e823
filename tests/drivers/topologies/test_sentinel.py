import asyncio
import signal
import time

import pytest

from aqworker import App, ImproperlyConfigured
from benchmarks.chaos import tasks
from tests.support.topologies import Sentinels
from tests.support.waiting import until


async def test_nothing_is_lost_when_the_primary_and_a_sentinel_are_killed(
    tmp_path, tls, workload, assert_whole
):
    with Sentinels(tmp_path, tls=tls) as group:
        ledger, traffic = await workload(broker_url=group.url)
        waiting = asyncio.create_task(
            (await tasks.triple.options(countdown=3).enqueue(7)).result(60)
        )
        await traffic.produce_until(1000)
        producing = asyncio.create_task(traffic.produce_until(4000))
        await until(lambda: ledger.accepted > 1500)
        deposed = group.primary
        group.sentinels[0].kill()
        deposed.kill()
        await producing
        assert (group.primary is not deposed, await waiting) == (True, 21)
        await assert_whole(ledger)


async def test_clients_leave_a_primary_that_hangs_and_do_not_return_when_it_wakes(
    tmp_path, workload, assert_whole, assert_delivered
):
    with Sentinels(tmp_path) as group:
        ledger, traffic = await workload(broker_url=group.url, redis_min_replicas=1)
        await traffic.produce_until(500)
        producing = asyncio.create_task(traffic.produce_until(2000))
        (deposed := group.primary).signal(signal.SIGSTOP)
        await producing
        deposed.signal(signal.SIGCONT)  # and for some seconds it believes that it is the primary
        await traffic.produce_until(3000)
        await assert_whole(ledger)

        for sentinel in group.sentinels:
            sentinel.kill()
        await traffic.produce_until(3500)
        await assert_delivered(ledger)


async def test_what_is_wrong_with_a_sentinel_url_is_named(tmp_path):
    with Sentinels(tmp_path, replicas=1) as group:
        for node in group.nodes:
            node.call("ACL", "SETUSER", "shop", "on", ">hunter2", "~*", "&*", "+@all")
        async with App(broker=group.url.replace("//", "//shop:hunter2@") + "/3"):
            pass
        for url, cause in [
            (group.url.replace("main", "other"), "no sentinel watches 'other'"),
            (f"redis+sentinel://127.0.0.1:{group.primary.port}/main", "is not a sentinel"),
            (f"redis+cluster://127.0.0.1:{group.primary.port}", "is not in a cluster"),
            (f"{group.url}?sentinel_username=x&sentinel_password=hunter2", "password"),
        ]:
            with pytest.raises(ImproperlyConfigured, match=cause) as caught:
                async with App(broker=url):
                    pass
            assert "hunter2" not in str(caught.value)


async def test_an_idle_sender_does_not_write_to_a_primary_that_has_been_deposed(tmp_path):
    with Sentinels(tmp_path, replicas=1) as group:
        old, new = group.nodes
        async with App(broker=group.url) as app:
            await app.send("first")
            sent = time.monotonic()
            group.sentinels[0].call("SENTINEL", "FAILOVER", "main")
            await until(lambda: group.primary is new and time.monotonic() > sent + 1)
            await app.send("second")
            assert [node.call("XLEN", "aq:{default}:inline") for node in (old, new)] == [1, 2]
