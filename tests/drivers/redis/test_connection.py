"""The connection beneath the Redis driver."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from aqworker import App, EnqueueFailed, ImproperlyConfigured
from aqworker.config.urls import parse_url
from aqworker.drivers.redis.connection import Dialer, connect
from aqworker.errors import TooManyConnections
from tests.support.proxy import Proxy
from tests.support.tls import Certificates
from tests.support.waiting import until


@pytest.fixture
def server(own_redis):
    return own_redis()


async def test_a_bad_or_cancelled_command_does_not_shift_the_others_replies(server):
    redis = connect(Dialer(parse_url(server.url)), "aq", 5)
    await redis.call("PING")
    calls = [redis.call("ECHO", word) for word in ("a", "\udc80", "b", "c", "d")]
    calls[2].cancel()
    await asyncio.sleep(0)
    calls[3].cancel()  # this one has left
    replies = await asyncio.gather(*calls, return_exceptions=True)
    assert (replies[0], type(replies[1]), replies[4]) == (b"a", UnicodeEncodeError, b"d")
    await redis.close()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("is_secure", [False, True])
def test_replies_are_whole_however_little_is_read_at_a_time(redis_server, tls, run, is_secure):
    words = [b"", b"short", bytes(range(256)) * 400]
    url = f"{redis_server.url}?"
    if is_secure:
        url = f"rediss://127.0.0.1:{redis_server.tls_port}?ssl_ca_certs={tls.authority}&"

    async def echo():
        redis = connect(Dialer(parse_url(f"{url}socket_read_size=97")), "aq", 30)
        try:
            return await asyncio.gather(*(redis.call("ECHO", word) for word in words))
        finally:
            await redis.close()

    with ThreadPoolExecutor(1) as thread:  # this thread's event loop is pytest's
        assert thread.submit(run, echo()).result() == words


async def test_a_batch_after_an_idle_disconnection_and_a_script_flush_goes_once(server):
    async with App(broker=server.url) as app:
        task = app.task(asyncio.sleep, name="sleep")
        await task.enqueue(0)
        server.call("SCRIPT", "FLUSH")
        server.call("CLIENT", "KILL", "TYPE", "normal")
        time.sleep(0.05)  # the loop has not seen it
        await app.enqueue_many([task.call(0)] * 100)
    assert server.call("XLEN", "aq:{default}:inline") == 101


async def test_a_unix_socket_a_user_and_a_database_are_used(own_redis, tmp_path_factory):
    path = tmp_path_factory.mktemp("u") / "r.sock"
    server = own_redis("--unixsocket", path)
    server.call("ACL", "SETUSER", "shop", "on", ">p/w", "~*", "&*", "+@all")
    async with App(broker=f"unix://shop:p%2Fw@{path}?db=3") as app:
        await app.send("task")
        assert "user=shop" in str(server.call("CLIENT", "LIST")).replace("': '", "=")
    assert list(server.call("INFO", "keyspace")) == ["db3"]


async def test_a_server_that_quotes_the_password_is_not_quoted(own_redis):
    server = own_redis("--rename-command", "AUTH", "")
    with pytest.raises(ImproperlyConfigured, match="unknown command") as caught:
        await App(broker=server.url.replace("//", "//:hunter2@")).__aenter__()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "query", ["ssl_ca_certs=a%00b", "ssl_cert_reqs=maybe", "ssl_min_version=7", "ssl_ciphers=none"]
)
async def test_a_bad_option_of_tls_is_named(redis_server, query):
    with pytest.raises(ImproperlyConfigured):
        await App(broker=f"rediss://127.0.0.1:{redis_server.tls_port}?{query}").__aenter__()


async def test_nothing_is_sent_to_what_does_not_answer_as_redis(redis_server):
    app = App(broker=f"redis://127.0.0.1:{redis_server.tls_port}")
    with pytest.raises(EnqueueFailed, match="was not enqueued"):
        await app.send("task")
    await app.close()


async def test_an_authority_in_the_url_replaces_the_systems(
    redis_server, tls, tmp_path, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.authority))
    url = f"valkeys://127.0.0.1:{redis_server.tls_port}?ssl_min_version=772"
    async with App(broker=url):
        pass
    with pytest.raises(ImproperlyConfigured, match="certificate verify failed"):
        await App(broker=f"{url}&ssl_ca_certs={Certificates(tmp_path).authority}").__aenter__()


@pytest.mark.parametrize(("query", "keeps_alive"), [("", True), ("&socket_keepalive=no", False)])
async def test_a_connection_has_its_name_and_tcp_keepalive(server, query, keeps_alive):
    link = connect(Dialer(parse_url(f"{server.url}?client_name=shop{query}")), "aq", 5).new_link()
    assert await link.call(("CLIENT", "GETNAME")) == b"shop"
    opened = link.socket._writer.get_extra_info("socket")
    assert bool(opened.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)) is keeps_alive
    await link.close()


@pytest.mark.slow
async def test_a_health_check_finds_a_dead_idle_connection_before_a_task_is_sent_on_it(server):
    async with Proxy(server.url) as proxy:
        url = f"{proxy.url}?health_check_interval=1"
        async with App(broker=url, broker_connection_timeout=2) as app:
            await app.send("task")
            proxy.swallow()
            idle_since = time.monotonic()
            await until(lambda: time.monotonic() > idle_since + 1)
            await app.send("task")
    assert server.call("XLEN", "aq:{default}:inline") == 2


async def test_a_command_whose_reply_is_lost_is_not_sent_again(server):
    async with Proxy(server.url) as proxy:
        redis = connect(Dialer(parse_url(proxy.url)), "aq", 5)
        await redis.call("PING")
        proxy.swallow(requests=False)
        reply = redis.call("INCR", "count")
        await until(lambda: server.call("GET", "count"))
        proxy.cut()
        (error,) = await asyncio.gather(reply, return_exceptions=True)
        assert (error.outcome_unknown, await redis.call("GET", "count")) == (True, b"1")
        await redis.close()


async def test_a_server_at_its_limit_of_clients_says_so(own_redis):
    server = own_redis("--maxclients", 1)
    redis = connect(Dialer(parse_url(server.url)), "aq", 5)

    async def has_the_only_place():
        return await asyncio.gather(redis.call("PING"), return_exceptions=True) == [b"PONG"]

    await until(has_the_only_place)
    with pytest.raises(TooManyConnections, match="max number of clients"):
        await redis.new_link().call(("PING",))
    await redis.close()


async def test_a_refusal_by_an_acl_names_the_command_and_the_channel(server):
    server.call("ACL", "SETUSER", "shop", "on", ">pw", "~*", "resetchannels", "+@all")
    redis = connect(Dialer(parse_url(server.url.replace("//", "//shop:pw@"))), "aq", 5)
    with pytest.raises(ImproperlyConfigured, match="PUBLISH on 'news'"):
        await redis.call("PUBLISH", "news", "x")
    await redis.close()
