"""Replicas behind a plain URL. ../topologies has the failovers."""

import signal

import pytest

from aqworker import App, EnqueueFailed
from tests.support.waiting import until, until_stats

pytestmark = pytest.mark.slow


@pytest.fixture
async def pair(own_redis, request):
    primary = own_redis("--repl-diskless-sync-delay", 0, *getattr(request, "param", ()))
    replica = own_redis("--replicaof", "127.0.0.1", primary.port)
    primary.call("SET", "streaming", 1)
    await until(lambda: replica.call("GET", "streaming"))
    primary.call("SET", "streaming", 2)
    await until(lambda: primary.call("INFO", "replication")["slave0"]["offset"])
    return primary, replica


async def test_an_enqueue_waits_for_a_replica_for_as_long_as_there_is_one(pair):
    primary, replica = pair
    replica.signal(signal.SIGSTOP)
    async with App(broker=primary.url, redis_min_replicas=0) as app:
        await app.send("task")
    async with App(broker=primary.url, broker_connection_timeout=2) as app:
        with pytest.raises(EnqueueFailed, match="redis_min_replicas") as caught:
            await app.send("task")
        assert caught.value.outcome_unknown
        replica.kill()
        await app.send("task")


async def test_a_worker_acks_only_once_a_replica_has_the_result(pair, caplog):
    """Or the result could be lost with this primary, and the ack go to the next."""
    primary, replica = pair
    async with App(broker=primary.url, broker_connection_timeout=1) as app:

        @app.task
        async def freeze_replica() -> None:
            replica.signal(signal.SIGSTOP)

        await freeze_replica.enqueue()
        async with app.worker():
            await until(lambda: "no replica" in caplog.text)
            await until_stats(app, unacked=1)
            replica.signal(signal.SIGCONT)
            await until_stats(app, unacked=0)


async def test_an_acl_without_wait_is_warned_of_and_enqueues(pair, caplog):
    pair[0].call("ACL", "SETUSER", "default", "-wait")
    async with App(broker=pair[0].url) as app:
        await app.send("task")
        await app.send("task")
    assert caplog.text.count("cannot wait for replicas") == 1


@pytest.mark.parametrize("pair", [("--rename-command", "WAIT", "")], indirect=True)
async def test_a_server_without_wait_enqueues_unless_replicas_are_required(pair):
    async with App(broker=pair[0].url) as app:
        await app.send("task")
    async with App(broker=pair[0].url, redis_min_replicas=1) as app:
        with pytest.raises(EnqueueFailed, match="unknown command"):
            await app.send("task")


async def test_a_server_with_no_replica_is_not_waited_for(own_redis):
    server = own_redis()
    async with App(broker=server.url) as app:
        for _ in range(50):
            await app.send("task")
    used = server.call("INFO", "commandstats")
    assert "cmdstat_wait" not in used
    assert used["cmdstat_info"]["calls"] < 10
