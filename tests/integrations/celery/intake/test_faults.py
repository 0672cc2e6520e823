"""No message is lost, and none runs twice, when a worker is killed or a server goes away."""

import asyncio
import signal

import pytest

from aqworker import BrokerUnavailable
from aqworker.integrations.celery.intake.hand_over import HandOver
from tests.support.celery_queues import depth, send_many, until_depth
from tests.support.proxy import Proxy
from tests.support.topologies import Sentinels
from tests.support.waiting import lines, until, until_stats

pytestmark = pytest.mark.faults

HANDED = "tests.support.celery_handed"
WITH_A_STORE = pytest.mark.on("redis", "amqp+store")


async def until_nothing_is_held(site, kind):
    def held():
        with site.app.connection_for_write() as connection:
            return connection.default_channel.client.hlen("unacked")

    async def reached():
        return not (kind == "redis" and await site.call(held)) and not await depth(site)

    await until(reached)


@WITH_A_STORE
@pytest.mark.parametrize(("step", "oldest"), [("publish", True), ("ack", False)])
async def test_a_worker_killed_during_the_hand_over_loses_nothing_and_doubles_nothing(
    app, site, kind, log, monkeypatch, step, oldest
):
    send = f"return [app.send_task('count', [{str(log)!r}, n]).id for n in range(20)]"
    ids = await site.produce(send, oldest=oldest)

    with monkeypatch.context() as patch:
        patch.setenv("DIE_BEFORE", step)
        doomed = await site.start_worker(app=HANDED, wait=False, worker_lease=3)
    assert await doomed.exit_status(60) == -signal.SIGKILL
    await site.start_worker(app=HANDED)

    assert [await site.get(site.app.AsyncResult(id), 60) for id in ids] == list(range(20))
    await until_nothing_is_held(site, kind)
    assert await site.get(await site.send("count", str(log), 20)) == 20
    await until_stats(app, "celery.celery", ready=0, delayed=0, unacked=0)
    assert set(map(int, lines(log))) == set(range(21))
    assert len(lines(log)) == 21


@pytest.mark.on("redis")
async def test_a_celery_worker_restores_what_our_killed_worker_had_taken(site, log, monkeypatch):
    def is_overdue():
        with site.app.connection_for_write() as connection:
            client = connection.default_channel.client
            return client.zcount("unacked_index", 0, client.time()[0] - 3601)

    result = await site.send("add", 1, 2)
    with monkeypatch.context() as patch:
        patch.setenv("DIE_BEFORE", "publish")
        doomed = await site.start_worker(app=HANDED, wait=False)
    assert await doomed.exit_status(60) == -signal.SIGKILL
    await until(lambda: site.call(is_overdue))

    await site.start_celery_worker("--pool=prefork", "--concurrency=1", oldest=True)
    assert await site.get(result) == 3


@WITH_A_STORE
async def test_a_worker_starts_and_goes_on_through_outages_of_celerys_broker(
    app, site, echo, caplog
):
    async with Proxy(site.settings["broker_url"]) as proxy:
        celery_app = site.make_app(broker_url=proxy.url)
        worker = site.worker(app, celery_app=celery_app)
        first = await site.send("echo", 1)
        proxy.go_down()

        async def come_up():
            await until(lambda: "Celery's broker is unavailable" in caplog.text)
            proxy.come_up()

        coming_up = asyncio.create_task(come_up())
        async with worker:
            await coming_up
            assert await site.get(first) == 1

            proxy.go_down()
            await until(worker.parts._problem)
            assert await (await echo.enqueue("native")).result(timeout=30) == "native"
            results = await send_many(site, "echo", range(5))
            proxy.come_up()
            assert [await site.get(each) for each in results] == list(range(5))
            await until(lambda: not worker.parts._problem())


@pytest.mark.on("redis", "amqp")
async def test_messages_wait_out_an_outage_of_our_own_broker(make_app, proxy, site, ran):
    app = make_app(broker_url=proxy.url)

    @app.task(name="note")
    async def note(number):
        ran.append(number)

    async with site.worker(app) as worker:
        proxy.go_down()
        results = await send_many(site, "note", range(5))
        await until(worker.parts._problem)
        proxy.come_up()
        for each in results:
            await site.get(each, 60)

    assert set(ran) == set(range(5))


@WITH_A_STORE
async def test_a_worker_that_cannot_hand_over_gives_its_messages_back_when_it_stops(
    make_app, site, monkeypatch
):
    was_taken = asyncio.Event()

    async def refuse(*_):
        was_taken.set()
        raise BrokerUnavailable("the broker is down")

    monkeypatch.setattr(HandOver, "_publish", refuse)

    async with site.worker(make_app(broker_connection_timeout=2)):
        result = await site.send("anything")
        await until(was_taken.is_set)
        assert await depth(site) == 0

    await until_depth(site, 1)
    assert await site.call(lambda: result.state) == "PENDING"


@pytest.mark.on("redis")
async def test_the_worker_follows_a_failover_of_celerys_redis(app, site, echo, tmp_path):
    with Sentinels(tmp_path, replicas=1) as group:
        site.settings["broker_url"] = ";".join(
            f"sentinel://127.0.0.1:{each.port}" for each in group.sentinels
        )
        site.settings["broker_transport_options"] = {"master_name": "main"}
        async with site.worker(app):
            assert await site.get(await site.send("echo", 1)) == 1

            (old := group.primary).kill()
            await until(lambda: group.primary is not old, 60)
            producer = site.make_app(broker_url=group.primary.url, broker_transport_options={})
            result = await site.call(producer.send_task, "echo", [2])
            assert await site.get(result, 60) == 2
