"""Nodes that announce addresses other than those in the URL."""

import contextlib

import pytest

from aqworker import App, ImproperlyConfigured
from tests.support.proxy import Proxy
from tests.support.tls import Certificates
from tests.support.topologies import RedisCluster, Sentinels
from tests.support.waiting import results, until

PORTS = {}


def through_proxies(address):
    return address[0], PORTS[address[1]]


async def run_tasks(app, meanwhile=None):
    task = app.task(len, name="len", executor="thread")
    async with app, app.worker():
        jobs = [await task.enqueue("x" * length) for length in range(20)]
        assert await results(jobs) == list(range(20))
        if meanwhile:
            await meanwhile()


@pytest.mark.parametrize("kind_of_group", [RedisCluster, Sentinels])
async def test_a_certificate_need_only_have_the_name_in_the_url(kind_of_group, tmp_path):
    with kind_of_group(tmp_path, tls=Certificates(tmp_path, "localhost")) as group:
        url = group.url.replace("rediss", "valkeys")
        await run_tasks(App(broker=url.replace("127.0.0.1", "localhost")))
        with pytest.raises(ImproperlyConfigured, match="certificate verify failed"):
            await App(broker=url).__aenter__()


async def test_a_nodes_certificate_may_have_its_address_in_place_of_that_name(tmp_path, tls):
    with Sentinels(tmp_path / "a", replicas=1, tls=tls) as group:
        # The sentinels are known by name, and the primary by its address.
        named = Certificates(tmp_path, "localhost")
        both = tmp_path / "both.pem"
        both.write_text(tls.authority.read_text() + named.authority.read_text())
        for sentinel in group.sentinels:
            sentinel.options += ("--tls-cert-file", named.cert, "--tls-key-file", named.key)
            sentinel.restart()
        url = group.url.replace("127.0.0.1", "localhost").replace(str(tls.authority), str(both))
        await run_tasks(App(broker=url))


async def test_every_connection_to_a_cluster_goes_to_the_remapped_address(tmp_path):
    with RedisCluster(tmp_path) as group:
        async with contextlib.AsyncExitStack() as stack:
            proxies = [await stack.enter_async_context(Proxy(node.url)) for node in group.nodes]
            PORTS.update({proxy.upstream: proxy.port for proxy in proxies})

            def is_alive():
                return any(node.call("PUBSUB", "CHANNELS", "*:alive:*") for node in group.nodes)

            async def check_connections():
                """The one that asks is not counted. A proxy notes its own a moment late."""
                await until(is_alive)
                clients = {
                    each["addr"]
                    for node in group.nodes
                    for each in node.call("CLIENT LIST")
                    if each["cmd"] != "client|list"
                }
                await until(lambda: not clients.difference(*(each.addresses for each in proxies)))

            url = f"redis+cluster://127.0.0.1:{proxies[0].port}"
            app = App(broker=url, redis_address_remap=through_proxies)
            await run_tasks(app, check_connections)
