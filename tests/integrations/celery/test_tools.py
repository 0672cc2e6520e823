"""Celery's command line and Flower, each as a real process."""

import contextlib
import json

import httpx
import pytest

from tests.support.celery_tools import until_celery_state
from tests.support.servers import free_port
from tests.support.waiting import lines, until

pytestmark = [pytest.mark.libraries, pytest.mark.on("redis", also=["amqp"])]

TO_OURS = "--destination=ours@test", "--timeout=20"


async def test_celerys_command_line_sees_and_controls_a_worker(site):
    worker = await site.start_worker("--hostname=ours@test", "-E")
    dump = site.start_celery("events", "--dump")
    camera = site.start_celery(
        "events", "--camera=tests.support.celery_camera.Printer", "-F", "0.1"
    )
    await dump.logs("ours@test [")
    await camera.logs("ours@test")

    assert "ours@test: OK" in (await site.cli("status", *TO_OURS, oldest=True)).stdout
    result = await site.send("add", 2, 3)
    await dump.logs(f"task succeeded: add({result.id}) args=(2, 3) kwargs={{}}")
    await camera.logs(f"{result.id}=SUCCESS")

    done = await site.cli("control", "terminate", *TO_OURS, "KILL", "one", "two", oldest=True)
    assert "terminate: tasks unknown" in done.stdout
    done = await site.cli("inspect", "revoked", "--json", *TO_OURS)
    assert sorted(json.loads(done.stdout)["ours@test"]) == ["one", "two"]
    assert "shutting down" in (await site.cli("control", "shutdown", *TO_OURS)).stdout
    assert await worker.exit_status() == 0
    await dump.logs("] shutdown:")
    assert "ERROR" not in worker.log


async def test_flower_shows_a_worker_and_all_its_actions_work(site, log, gate, monkeypatch):
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    site.settings["worker_pool_restarts"] = True
    worker = await site.start_worker("--hostname=ours@test", "--concurrency=1")
    port = free_port()
    flower = site.start_celery("flower", "--address=127.0.0.1", f"--port={port}")
    client = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)

    async def get(path, **params):
        response = await client.get(path, params=params)
        assert response.status_code == 200, response.text
        return response

    async def act(path, **params):
        """Flower waits one second for a reply. The effect is checked either way."""
        response = await client.post(f"/api/{path}", params=params)
        assert response.is_success or "Unknown reason" in response.text, response.text
        return response.is_success

    async def until_shown(condition):
        """Flower gives a worker one second to reply, and then keeps what it knew."""

        async def shown():
            with contextlib.suppress(httpx.TransportError, KeyError):
                asked = {"refresh": 1, "workername": "ours@test"}
                response = await client.get("/api/workers", params=asked)
                return response.is_success and condition(response.json()["ours@test"])

        await until(shown, timeout=60)

    async def until_task(id, state):
        async def has_state():
            response = await client.get(f"/api/task/info/{id}")
            return response.is_success and response.json()["state"] == state and response.json()

        return await until(has_state)

    async def counts_as_online():
        return 'flower_worker_online{worker="ours@test"} 1.0' in (await get("/metrics")).text

    async def sends_task_events():
        await site.get(await site.send("add", 0, 0))
        return (await get("/api/tasks")).json()

    async with client:
        await until_shown(
            lambda ours: "add" in ours["registered"] and ours["conf"] and ours["stats"]
        )
        await until(sends_task_events)  # which Flower enables every five seconds

        sent = (await client.post("/api/task/async-apply/add", json={"args": [2, 3]})).json()
        task = await until_task(sent["task-id"], "SUCCESS")
        assert (task["name"], task["result"], task["worker"]) == ("add", "5", "ours@test")

        delayed = await site.send("add", 1, 1, countdown=999)
        running = await site.send("hold", str(log), str(gate))
        await until(lambda: lines(log))
        reserved = await site.send("add", 1, 1)
        await until_shown(lambda ours: ours["active"] and ours["reserved"] and ours["scheduled"])
        page = (await get("/worker/ours@test")).text
        assert all(each.id in page for each in (running, reserved, delayed))
        assert "ours@test" in (await get("/workers", json=1)).text
        assert "add" in (await get(f"/task/{sent['task-id']}")).text
        await until(counts_as_online)

        await act(f"task/revoke/{reserved.id}")
        await until_task(reserved.id, "REVOKED")
        await act(f"task/revoke/{running.id}", terminate="true")
        await until_task(running.id, "REVOKED")
        await until_celery_state(site, running, "REVOKED")

        await act("task/rate-limit/add", workername="ours@test", ratelimit="9/s")
        await until(lambda: act("task/timeout/add", workername="ours@test", soft=5, hard=9))
        await act("worker/pool/grow/ours@test", n=3)
        await act("worker/pool/shrink/ours@test")
        await until(lambda: act("worker/pool/restart/ours@test"))
        await act("worker/queue/add-consumer/ours@test", queue="mail")
        await act("worker/queue/cancel-consumer/ours@test", queue="celery")
        await until_shown(
            lambda ours: (
                "add [rate_limit=9/s]" in ours["registered"]
                and ours["stats"]["pool"]["max-concurrency"] == 3
                and [queue["name"] for queue in ours["active_queues"]] == ["mail"]
            )
        )
        await act("worker/pool/autoscale/ours@test", min=1, max=5)
        await until_shown(lambda ours: ours["stats"]["autoscaler"]["max"] == 5)
        await act("worker/shutdown/ours@test")
        assert await worker.exit_status() == 0
    assert "Traceback" not in flower.log + worker.log
