"""What version 1 stored must open in every later release. Never change the files in v1/."""

import gzip
import json
import shutil
from decimal import Decimal
from pathlib import Path

import aiormq
import pytest
from msgspec import Raw

from aqworker import App, JobState, Limit, TaskRevoked
from aqworker.control import wire
from aqworker.formats import event_batch, message, records
from aqworker.formats.codec import read_plain
from aqworker.formats.letters import decode_letter
from aqworker.worker.run.revocation_cache import StateFile
from aqworker.workflows import steps
from tests.support.servers import RedisServer
from tests.support.values import STANDARD, same
from tests.support.waiting import until_letters

SAMPLES = Path(__file__).parent / "v1"
DECODERS = {
    "message.json": message.decode,
    "workflow.json": message.decode,
    "success.json": records.decode_record,
    "failure.json": records.decode_record,
    "fan_in.json": steps.decode_gathering,
    "request.json": wire.decode_request,
    "reply.json": wire.decode_reply,
    "events.json": event_batch.decode_batch,
}


def sample(name):
    return (SAMPLES / name).read_bytes()


@pytest.mark.parametrize("name", DECODERS)
def test_every_field_of_a_sample_is_read(name):
    fields = json.loads(sample(name))
    fields.pop("waited", None)  # it named a permit of release 0.1, and there are none any more
    assert json.loads(message.encode(DECODERS[name](sample(name)))) == fields


def test_values_and_a_dead_letter_are_read():
    values = read_plain(Raw(sample("values.json")))
    assert len(values) >= 38
    assert same(values, STANDARD[: len(values)])
    header, body = decode_letter(sample("letter.txt"))
    assert (header.id, str(header.failure), header.hidden) == (
        "order-7",
        "ValueError: declined",
        True,
    )
    assert body == sample("message.json")


async def test_a_state_file_is_read():
    assert StateFile(SAMPLES / "state.json").load() == {"job:*:order-9": 4102444800}


def shop(url, **settings):
    """The app that left the stored deployments behind."""
    app = App(broker=url, **settings)

    @app.task(name="bill")
    async def bill(total: Decimal) -> Decimal:
        return 1 / total

    @app.task(name="total")
    async def total(parts: list[Decimal]) -> Decimal:
        return sum(parts)

    if app.conf.store:
        app.task(bill.function, name="limited", limit=Limit(concurrency=1))
    app.schedule("hourly", bill.call(Decimal(1)), every=3600)
    return app


@pytest.fixture(params=["sqlite", "redis"])
def stored_url(request, tmp_path, redis_server):
    if request.param == "sqlite":
        (tmp_path / "queue.db").write_bytes(gzip.decompress(sample("queue.db.gz")))
        yield f"sqlite:///{tmp_path}/queue.db"
    else:
        shutil.copy(SAMPLES / "dump.rdb", tmp_path)
        with RedisServer(tmp_path) as server:
            yield server.url


async def test_a_stored_deployment_carries_on(stored_url):
    fan_in = sample("fan_in_id.txt").decode().strip()
    async with shop(stored_url) as app:
        bill = app.tasks["bill"]
        assert await app.job("done").result(0) == Decimal("0.5")
        assert (await bill.options(unique="key").enqueue(Decimal(9))).id == "unique"
        assert (await app.scheduler().status())[0].last is not None
        (letter,) = await app.dead_letters.list()
        assert (letter.id, letter.arguments()) == ("dead", ([Decimal(0)], {}))
        async with app.worker(queues=["default", "idle"]):
            for id in ("queued", "due", "unique", "parked"):
                assert await app.job(id).result(20) == Decimal("0.25")
            assert await app.job(fan_in).result(20) == Decimal("0.75")
            with pytest.raises(TaskRevoked):
                await app.job("revoked").result(20)
            (delayed,) = next(iter((await app.control.inspect(timeout=20).scheduled()).values()))
        assert delayed["request"]["id"] == "later"
        assert (await app.job("later").status()).state is JobState.PENDING


async def test_a_stored_deployments_jobs_are_listed_once_each(stored_url):
    async with shop(stored_url, dead_letter_expires="36500d") as app:
        for _ in range(2):
            ids = [job.id for job in await app.jobs.list()]
            assert len(ids) == len(set(ids))
            assert {"done", "dead", "queued", "later", "revoked"} <= set(ids)
        (dead,) = await app.jobs.list(state="failure", search="division")
        assert (dead.id, dead.queue, dead.args) == ("dead", "default", [Decimal(0)])


@pytest.mark.on("amqp")
async def test_rabbitmq_queues_of_version_1_are_taken_as_they_are(conf):
    declared = json.loads(sample("rabbitmq.json").replace(b"aq.", f"{conf['namespace']}.".encode()))
    async with aiormq.connect(conf["broker_url"]) as connection:
        channel = await connection.channel()
        for name, (kind, arguments) in declared["exchanges"].items():
            await channel.exchange_declare(
                name, exchange_type=kind, durable=True, arguments=arguments
            )
        for name, arguments in declared["queues"].items():
            await channel.queue_declare(name, durable=True, arguments=arguments)
        await channel.basic_publish(
            sample("message.json"), routing_key=f"{conf['namespace']}.default.inline"
        )
    app = shop(conf["broker_url"], namespace=conf["namespace"], task_unknown_grace=0)
    async with app, app.worker():
        delayed = await app.tasks["bill"].options(countdown=0.3).enqueue(Decimal(1))
        assert await delayed.result(20) == 1
        assert [letter.id for letter in await until_letters(app)] == ["order-7"]
