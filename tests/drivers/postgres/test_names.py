import asyncpg
import pytest

from aqworker.drivers.broker import Lane, Member
from tests.support.drivers import LANE, publish

pytestmark = pytest.mark.on("postgres")


@pytest.fixture(params=["LATIN1", "SQL_ASCII"])
def url(request, postgres_server, conf):
    name = f"{request.param}_{conf['namespace']}".lower()
    options = f"ENCODING '{request.param}' LOCALE 'C' TEMPLATE template0"
    postgres_server.call(f'CREATE DATABASE "{name}" {options}')
    return postgres_server.url_of(name)


@pytest.mark.parametrize("url", ["LATIN1"], indirect=True)
async def test_names_need_not_fit_the_databases_encoding(url, make_backend):
    broker, lane = make_backend(broker_url=url).broker, Lane("日本é🙂", "inline")
    await publish(broker, b"far", lane=lane)
    assert await broker.known_queues(["inline"]) == {lane.queue}
    consumer = broker.consume(lambda: None)
    await consumer.assign([LANE, lane], 9)
    assert [(each.lane, each.body) for each in await consumer.fetch(9)] == [(lane, b"far")]
    await broker.join("中", Member("id", "日本"))
    assert (await broker.roster("中")).names == {"id": "日本"}


async def test_a_transaction_can_enqueue_to_any_queue(url, make_app, make_backend):
    app = make_app(broker_url=url)
    connection = await asyncpg.connect(url)
    async with connection.transaction():
        await app.task(echo).options(queue="日本", transaction=connection).enqueue(7)
    await connection.close()
    assert await make_backend(broker_url=url).broker.known_queues(["inline"]) == {"日本"}


async def echo(value: int) -> int:
    return value
