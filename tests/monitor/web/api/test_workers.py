import pytest

from tests.support.dashboard import SHUTDOWN, client_of


@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_an_action_reaches_one_of_two_namesakes_and_its_queue_stays_listed(app):
    async def queues():
        return [each["name"] for each in (await client.get("/api/status")).json()["queues"]]

    first, second = app.worker(hostname="w@h"), app.worker(hostname="w@h", queues=["rare"])
    async with first, second, client_of(app) as client:
        _, later = (await client.get("/api/workers")).json()
        await client.post("/api/control", json=SHUTDOWN | {"worker": later["name"]})
        assert (first.stopping, second.stopping) == (False, True)
        await second.wait()
        await client.post("/api/control", json={"command": "pool_grow", "worker": None})
        assert await queues() == ["default", "rare"]
