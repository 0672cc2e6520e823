import asyncio

import pytest

from aqworker import current_job, group
from aqworker.control import revoking
from aqworker.errors import NotTerminated
from aqworker.monitor import holders
from aqworker.monitor.actions import ongoing, workflows
from tests.support.dashboard import client_of
from tests.support.waiting import until, until_state

pytestmark = pytest.mark.on("redis", also=["postgres", "sqlite", "amqp+store"])


async def picture_of(client, job):
    return (await client.get("/api/workflow", params={"id": job.id})).json()


async def test_a_slow_revocation_outlasts_its_request_and_reports_its_end(app, tasks, monkeypatch):
    revoke_known, may_go_on, batches = revoking.revoke_known, asyncio.Event(), []

    async def slowly(client, jobs, *options):
        await may_go_on.wait()
        await revoke_known(client, jobs, *options)
        batches.append(len(jobs))
        raise NotTerminated("a worker is silent")

    monkeypatch.setattr(revoking, "revoke_known", slowly)
    monkeypatch.setattr(ongoing, "ANSWER_WITHIN", 0)
    monkeypatch.setattr(workflows, "_REVOKED_AT_ONCE", 2)
    first = (await group(tasks.greet.call(name) for name in "abc").enqueue()).members[0]

    async with client_of(app) as client:

        async def reports(expected):
            return (await picture_of(client, first))["action_reports"] == [expected]

        for _ in range(2):
            answer = (await client.post("/api/workflow/revoke", json={"id": first.id})).json()
            assert "Revoking is under way" in answer["ok"]
        assert await reports(answer["ok"])
        may_go_on.set()
        await until(lambda: reports("Revoking did not finish: a worker is silent"))
        assert (await picture_of(client, first))["workflow"]["counts"] == {"revoked": 3}
    assert batches == [2, 1]


async def test_a_step_that_no_worker_holds_is_not_running(app, tasks, monkeypatch):
    async def step():
        return (await picture_of(client, job))["workflow"]["parts"][0]

    async def step_is(state):
        return (await step())["state"] == state

    monkeypatch.setattr(holders.Holders, "is_lost", lambda *_: is_lost)
    is_lost, job = False, await tasks.hold.call().then(tasks.greet.call("ann")).enqueue()
    async with app.worker(), client_of(app) as client:
        await until(lambda: step_is("running"))
        is_lost = True
        assert await step_is("retrying")
        assert "worker was lost" in (await step())["note"]
        await client.post("/api/workflow/revoke", json={"id": job.id})
        assert await step_is("revoked")


async def test_a_durable_job_that_has_succeeded_still_shows_its_work(app, tasks):
    @app.task(name="order")
    async def order() -> None:
        await current_job().run("all", group(60 * [greet.call("ann")]).then(greet.call("ann")))
        await current_job().run("one", greet.call("cy"))

    greet = tasks.greet
    tasks.welcome.add("ann")
    async with app.worker(), client_of(app) as client:
        await until_state(failed := await order.enqueue(), "FAILURE")
        tasks.welcome.add("cy")
        await (job := await failed.resume()).result(20)

        async def shows_work():
            return len((await picture_of(client, job))["enqueued"]) > 1

        await until(shows_work)
        chain, *calls = (await picture_of(client, job))["enqueued"]
    assert chain["parts"][0]["counts"] == {"succeeded": 60}
    assert [(call["state"], call.get("workflow")) for call in calls] == [("succeeded", None)]
