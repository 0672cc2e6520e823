import pytest

from aqworker import TaskFailed
from tests.support.dashboard import SHUTDOWN, client_of
from tests.support.waiting import until, until_letters


@pytest.mark.on("sqlite")
async def test_bad_requests_get_a_reason(app):
    async with app.worker(), client_of(app) as client:
        for path, body, status, reason in [
            ("control", {"command": "shutdown"}, 400, "worker"),
            ("control", {"command": "pool_restart", "worker": None}, 400, "no command"),
            ("control", {"command": "pool_grow", "worker": "gone@h"}, 409, "gone@h: no answer"),
            ("control", {"command": "rate_limit", "worker": None}, 409, "task_name"),
            ("revoke", {"id": ""}, 409, "task_id"),
            ("revoke", {"id": "x" * 100_000}, 413, "at most"),
            ("dead/replay", {"id": "x", "queue": "default"}, 404, "no dead letter"),
        ]:
            response = await client.post(f"/api/{path}", json=body)
            assert (response.status_code, reason in response.json()["error"]) == (status, True)
        assert (await client.get("/api/tasks?state=done")).status_code == 400
        assert (await client.get("/api/task?id=never")).status_code == 404


async def test_the_api_and_metrics_count_tasks_and_queues(app, tasks):
    async def counted():
        history = (await client.get("/api/history")).json()
        return any(point["failed"] and point["median"] for point in history["points"]) and history

    await tasks.hold.options(queue="idle").enqueue()
    app.conf.task_queues = ["idle"]
    async with app.worker(queues=["default"], hostname="w@h"), client_of(app) as client:
        (worker,) = (await client.get("/api/workers")).json()
        assert (worker["name"], worker["status"], worker["queues"]) == (
            "w@h",
            "online",
            ["default"],
        )
        await tasks.greet.enqueue("foe")
        assert [(each["name"], each["failed"]) for each in (await until(counted))["tasks"]] == [
            ("greet", 1)
        ]
        metrics = (await client.get("/metrics")).text
    assert 'aqworker_queue_depth{queue="idle",state="ready"} 1.0' in metrics
    assert 'aqworker_tasks_total{outcome="failed",task="greet"} 1.0' in metrics
    assert 'aqworker_slots{kind="coroutines",worker="w@h"} 100.0' in metrics


@pytest.mark.on("redis", also=["postgres"])
async def test_an_earlier_job_is_found_in_the_store_and_hidden_arguments_stay_so(app, make_app):
    @app.task(name="login", hide_arguments=True)
    async def login(password: str) -> None:
        raise PermissionError("no entry")

    stranger = make_app()
    async with app.worker():
        job = await stranger.send("login", ["hunter2"], id="a/../b")
        with pytest.raises(TaskFailed):
            await job.result(10)
        await until_letters(app)
    async with client_of(stranger) as client:
        task = (await client.get("/api/task", params={"id": job.id})).json()
        assert (task["state"], task["exception"]) == ("FAILURE", "PermissionError: no entry")
        (letter,) = (await client.get("/api/dead")).json()
        assert letter["args"] == "('<hidden>',)"
        await client.post("/api/dead/discard", json={"id": job.id, "queue": "default"})
    assert await app.dead_letters.list() == []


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


@pytest.mark.on("redis", also=["postgres"])
async def test_a_waiting_task_is_listed_with_no_worker_and_shown_as_revoked(app, tasks):
    app.conf.task_send_sent_event = True
    async with client_of(app) as client:
        await client.get("/api/status")
        job = await tasks.greet.options(countdown=600).enqueue("later")
        await app.send("stranger", ["hunter2"], countdown=700)
        listed = (await client.get("/api/scheduled")).json()
        assert [each["args"] for each in listed] == ["('later',)", "('<hidden>',)"]

        async def states():
            return [each["state"] for each in (await client.get("/api/tasks?q=greet")).json()]

        assert await until(states) == ["PENDING"]
        revocations = [await client.post("/api/revoke", json={"id": job.id}) for _ in range(2)]
        assert [each.status_code for each in revocations] == [200, 409]
        assert await states() == ["REVOKED"]
