"""Whole deployments that use what came after release 0.1. write_samples.py left them behind."""

import gzip
import json
from decimal import Decimal

import aiormq
import psycopg
import pytest

from aqworker import JobState, TaskFailed
from tests.formats.additions.shop import SAMPLES, make_shop
from tests.support.servers import RedisServer
from tests.support.waiting import until, until_stats

FILES = {"sqlite": "queue.db", "redis": "dump.rdb", "postgres": "postgres.sql"}
LASTING = {"result_expires": "36500d", "dead_letter_expires": "36500d"}

pytestmark = pytest.mark.on(*FILES)


def sample(name):
    return gzip.decompress((SAMPLES / f"{name}.gz").read_bytes())


@pytest.fixture
def url(kind, request, tmp_path):
    if kind == "postgres":
        server = request.getfixturevalue("postgres_server")
        url = server.url_of(database := server.new_database())
        with psycopg.connect(url) as connection:
            connection.execute(sample(FILES[kind]))
        yield url
        server.call(f"DROP DATABASE {database} WITH (FORCE)")
        return
    (tmp_path / FILES[kind]).write_bytes(sample(FILES[kind]))
    if kind == "sqlite":
        yield f"sqlite:///{tmp_path}/queue.db"
    else:
        with RedisServer(tmp_path) as server:
            yield server.url


@pytest.fixture
async def shop(url, ran):
    async with make_shop(ran, broker=url, **LASTING) as app:
        yield app


@pytest.fixture
def ids(kind):
    return json.loads((SAMPLES / "ids.json").read_text())[FILES[kind]]


async def test_its_history_schedules_pauses_and_keys_are_read(shop, ids, kind):
    (failed,) = await shop.jobs.list(state="failure", task="fragile", search="ada")
    assert (failed.args, failed.worker) == (["ada"], "w1@shop")
    assert failed.failure.class_path == "builtins:LookupError"
    assert (await shop.jobs.get("large")).args == ["large " * 400]
    assert {job.id for job in await shop.jobs.list(state="success")} >= {"large", "once"}
    waiting = await shop.jobs.list(state="waiting")
    assert [job.id for job in waiting] == ["short nap", "long nap", "order"]
    assert (await shop.tasks["note"].options(unique="key").enqueue("twice")).id == "once"

    daily, often, *staged = await shop.schedules.list()
    assert (daily.name, str(daily)) == ("daily", "0 9 * * * (Asia/Tokyo)")
    assert (often.name, often.grace) == ("often", 60)
    assert [each.name for each in staged] == ["staged"] * (kind == "postgres")

    billing = (await shop.queues.stats("billing"))["billing"]
    assert (billing.paused, billing.ready + billing.delayed) == (True, 10)


async def test_its_durable_jobs_go_on_and_repeat_no_step(shop, ran):
    order = shop.tasks["order"].job("order")
    assert [each.name for each in (await order.status()).waiting_for] == ["shipped"]
    async with shop.worker(queues=["default"]):
        await order.signal("shipped", "parcel")
        assert await order.result(20) == [Decimal("9.90"), "sku-1", ["box 1", "box 2"], "parcel"]
        assert await shop.job("short nap").result(20) == "awake"
    assert [item async for item in order.stream()] == [Decimal("9.90"), "packed", "parcel"]
    assert not {"charge", "check stock", "box 1", "box 2"}.intersection(ran)
    assert (await shop.job("long nap").status()).state is JobState.WAITING


async def test_its_workflows_and_saved_work_go_on(shop, ids, ran):
    with pytest.raises(TaskFailed, match="no such customer"):
        await shop.job(ids["failed"]).result(0)
    async with shop.worker():
        assert await (await shop.job(ids["failed"]).resume()).result(20) == "mended ada"
        assert await shop.job(ids["forked"]).result(20) == ["member", "mended member"]
        assert await shop.job(ids["signalled"]).result(20) == "early"
        assert await (await shop.schedules.run_now("often")).result(20) == "mended often"
    assert "ada" not in ran


async def test_its_waiting_jobs_run_once_and_in_order(shop, ran, kind):
    keyed = [f"{key} {number}" for key in ("ordered", "fair", "limited") for number in range(3)]
    expected = [*keyed, "burst 2", "low"]
    if kind == "postgres":
        expected += ["from the outbox", "staged 1", "staged 2", "staged"]
    await shop.queues.resume("billing")
    async with shop.worker(queues=["default", "billing"]):
        await until(lambda: {*expected} <= {*ran})
        await until_stats(shop, "billing", ready=0, unacked=0, delayed=0)
    assert sorted(ran) == sorted(expected)
    assert [label for label in ran if label.startswith("ordered")] == keyed[:3]


async def restore(url, stored):
    async with aiormq.connect(url) as connection:
        channel = await connection.channel()
        for each in stored["exchanges"]:
            await channel.exchange_declare(
                each["name"], exchange_type=each["type"], durable=True, arguments=each["arguments"]
            )
        for queue in stored["queues"]:
            await channel.queue_declare(queue["name"], durable=True, arguments=queue["arguments"])
        for each in stored["bindings"]:
            await channel.queue_bind(
                each["destination"],
                each["source"],
                each["routing_key"],
                arguments=each["arguments"],
            )
        # A delayed message's wait begins here, so it must not reach its lane before the counter.
        for queue in sorted(stored["queues"], key=lambda queue: ".delay-" in queue["name"]):
            for each in queue["messages"]:
                is_delayed = "x-message-ttl" in queue["arguments"]
                await channel.basic_publish(
                    each["body"].encode(),
                    exchange=each["exchange"] if is_delayed else "",
                    routing_key=each["routing_key"] if is_delayed else queue["name"],
                    properties=aiormq.spec.Basic.Properties(
                        headers=each["headers"], expiration=each["expiration"]
                    ),
                )


@pytest.mark.on("amqp")
async def test_what_rabbitmq_holds_without_a_store_is_read(conf, ran):
    stored = sample("rabbitmq.json").replace(b'"aq.', f'"{conf["namespace"]}.'.encode())
    assert b"purged" in stored
    await restore(conf["broker_url"], json.loads(stored))
    async with make_shop(ran, broker=conf["broker_url"], namespace=conf["namespace"]) as app:
        assert "celery.mail" in await app.queues.stats()
        (letter,) = await app.dead_letters.list()
        assert (letter.task, letter.arguments()) == ("fragile", (["ada"], {}))
        async with app.worker():
            await until_stats(app, "idle", ready=0, unacked=0, delayed=0)
            await until_stats(app, ready=0, unacked=0)
    assert sorted(ran) == ["low", "queued"]
