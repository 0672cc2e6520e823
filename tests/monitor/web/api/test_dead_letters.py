import asyncio
import json

import pytest

from aqworker.dead_letters import bulk
from aqworker.dead_letters.api import source_of
from aqworker.dead_letters.filters import Filter
from aqworker.monitor.actions.dead_letters import BulkAction
from tests.support.dashboard import client_of
from tests.support.letters import bury, letter
from tests.support.waiting import until, until_letters, until_stats


@pytest.mark.on("redis", "amqp", also=["sqlite", "postgres", "amqp+store"])
async def test_two_dashboards_that_replay_together_run_each_letter_once(app):
    runs = []

    @app.task(name="doomed", ignore_result=True)
    async def doomed(number: int) -> None:
        runs.append(number)
        raise ValueError(f"order {number} declined")

    async with app.worker(), client_of(app) as one, client_of(app) as other:
        await app.enqueue_many([doomed.call(number) for number in range(20)])
        await until_letters(app, 20)
        found = (await one.get("/api/dead/search")).json()
        many = {"matching": {"group": found["groups"][0]["id"], "as_of": found["as_of"]}}
        await asyncio.gather(*(c.post("/api/dead/replay-many", json=many) for c in (one, other)))
        await until(lambda: len(runs) >= 40)
        await until_letters(app, 20)
        assert (await other.post("/api/dead/replay-many", json=many)).json()["done"] == 0
    assert sorted(runs) == sorted([*range(20)] * 2)


@pytest.mark.on("sqlite")
async def test_a_bulk_action_reports_what_stays_and_refuses_unclear_requests(app, broker):
    await bury(broker, letter("fine"), b"garbage")
    async with client_of(app) as client, client_of(app, unauthenticated=True, read_only=True) as ro:
        found = (await ro.get("/api/dead/search")).json()
        many = {"letters": [{"key": each["key"], "queue": "default"} for each in found["letters"]]}
        assert (await ro.post("/api/dead/discard-many", json=many)).status_code == 403
        for body in {}, {"matching": {}}, {"matching": {"as_of": found["as_of"], "tsak": "x"}}:
            assert (await client.post("/api/dead/discard-many", json=body)).status_code == 400
        for query in {"after": "x"}, {"q": "x" * 501}:
            assert (await client.get("/api/dead/search", params=query)).status_code == 400

        headers = {"Accept": "text/event-stream"}
        answer = await client.post("/api/dead/replay-many", json=many, headers=headers)
    report = {}
    for event in answer.text.split("data: ")[1:]:
        report |= json.loads(event)
    assert (report["done"], report["refused"], report["ended"]) == (1, 1, True)
    assert "cannot be replayed" in report["refusals"][0]["error"]


@pytest.mark.on("amqp", also=["sqlite", "redis", "postgres"])
async def test_an_action_that_is_stopped_finishes_its_batch_and_begins_no_other(
    app, broker, monkeypatch
):
    await bury(broker, *(letter(f"job-{number}") for number in range(510)))
    await until_stats(app, dead=510)
    everything, publish = bulk.Matching(["default"], Filter.of({})), broker.publish
    action = BulkAction(bulk.replay(source_of(app.dead_letters), everything))
    monkeypatch.setattr(broker, "publish", lambda batch: action.stop() or publish(batch))
    await action.run()
    assert action.done == 500
    await until_stats(app, ready=500, dead=10)
