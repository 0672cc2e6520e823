import json
import time

import pytest

from aqworker import TaskFailed, current_job
from aqworker.drivers.store import Entry
from aqworker.monitor.web.api import routing
from tests.support.dashboard import client_of
from tests.support.waiting import until, until_letters, until_state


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


@pytest.mark.on("sqlite", also=["redis", "postgres"])
async def test_a_suspended_job_shows_what_it_waits_for_and_counts_as_one_attempt(app, tasks):
    async def listed(state):
        found = (await client.get(f"/api/tasks?state={state}&q={job.id}")).json()
        return [each for each in found if each["runtime"]]  # which its event brings

    async with app.worker(), client_of(app) as client:
        await until_state(earlier := await tasks.listen.enqueue("sent"), "WAITING")
        stored = (await client.get(f"/api/task?id={earlier.id}")).json()
        assert (stored["state"], stored["waiting_for"][0]["name"]) == ("WAITING", "sent")
        assert 'state="waiting"} 1.0' in (await client.get("/metrics")).text

        job = await tasks.listen.enqueue("paid")
        (waiting,) = await until(lambda: listed("waiting"))
        assert [(each["kind"], each["name"]) for each in waiting["waiting_for"]] == [
            ("signal", "paid")
        ]
        await job.signal("paid", None)
        (done,) = await until(lambda: listed("success"))
        metrics = (await client.get("/metrics")).text
    assert (done["waiting_for"], done["runtime"] > waiting["runtime"]) == ([], True)
    assert done["wait"] > 0
    assert 'aqworker_task_runtime_seconds_count{task="listen"} 1.0' in metrics


@pytest.mark.on("sqlite", also=["redis", "postgres"])
@pytest.mark.parametrize("is_inherited", [False, True])
async def test_the_names_of_a_hidden_jobs_waits_are_hidden(app, tasks, is_inherited):
    @app.task(hide_arguments=True)
    async def reset(token: str, waits: bool) -> str:
        return await current_job().wait_for(f"confirm-{token}", str) if waits else token

    work = reset.call("s3cret", not is_inherited)
    work = work.then(tasks.listen) if is_inherited else work

    async def waiting():
        both = (await client.get("/api/tasks?state=waiting")).json()
        return len(both) == 2 and both

    async with app.worker():
        await until_state(earlier := await work.enqueue(), "WAITING")
        async with client_of(app) as client:
            stored = (await client.get(f"/api/task?id={earlier.id}")).json()
            await work.enqueue()
            listed = await until(waiting)
            assert (await client.get("/api/tasks?q=s3cret")).json() == []
    for task in (stored, *listed):
        assert [(each["kind"], each["name"]) for each in task["waiting_for"]] == [
            ("signal", "<hidden>")
        ]
    assert "s3cret" in (await earlier.status()).waiting_for[0].name


@pytest.mark.on("sqlite", also=["redis", "postgres", "amqp+store", "amqp"])
async def test_jobs_that_only_events_tell_of_are_paged_among_the_recorded(app, echo, kind):
    @app.task(ignore_result=True)
    async def ping(number: int) -> None: ...

    async def every_page():
        jobs, before = [], ""
        while before is not None:
            asked = {"state": "success", "limit": 3, "before": before}
            page = (await client.get("/api/jobs", params=asked)).json()
            jobs, before = jobs + page["jobs"], page["next"]
        return [(each["uuid"], each["recorded"]) for each in jobs]

    async def is_settled():
        """A job's event may come before its record."""
        return await every_page() == sent[::-1]

    async with app.worker(), client_of(app) as client:
        await client.get("/api/status")
        sent = []
        for number in range(11):
            task = ping if number % 3 else echo
            sent.append(((await task.enqueue(number)).id, task is echo and kind != "amqp"))
        await until(is_settled)


@pytest.mark.on("sqlite", also=["redis", "postgres"])
async def test_what_a_worker_has_said_is_hidden_stays_so_in_a_strangers_queued_job(app, make_app):
    @app.task(name="login", hide_arguments=True)
    async def login(password: str) -> None: ...

    stranger = make_app()
    async with client_of(stranger) as client:
        async with app.worker():
            await client.get("/api/status")
        job = await stranger.send("login", ["hunter2"])
        assert (await client.get("/api/tasks?q=hunter2")).json() == []
        for path in ("tasks", "jobs", "task", "task/arguments"):
            text = (await client.get(f"/api/{path}?id={job.id}")).text
            assert ("<hidden>" in text, "hunter2" in text) == (True, False), path


@pytest.mark.on("sqlite", also=["amqp"])
async def test_an_error_that_quotes_a_hidden_argument_does_not_give_it_away(app):
    @app.task(name="login", hide_arguments=True)
    async def login(password: str) -> None:
        raise PermissionError(f"{password} is wrong")

    async def heard_fail():
        found = (await client.get("/api/tasks?state=Failed")).json()
        return [each for each in found if each["pid"]]

    async with app.worker(), client_of(app) as client:
        await client.get("/api/status")
        job = await login.enqueue("hunter2")
        assert (await until(heard_fail))[0]["exception"] == "PermissionError: <hidden> is wrong"
        assert (await client.get("/api/tasks?q=hunter2")).json() == []
        assert "hunter2" not in (await client.get(f"/api/task?id={job.id}")).text


@pytest.mark.on("sqlite")
async def test_a_slow_answer_is_reused_until_an_action_outdates_it(app, tasks, monkeypatch):
    async def look():
        return (await client.get("/api/task", params={"id": job.id})).json()

    monkeypatch.setattr(routing, "_SLOW", 0)
    monkeypatch.setattr(routing, "_REST", 10**9)
    job = await tasks.hold.enqueue()
    async with client_of(app) as client:
        assert (await look())["state"] == "PENDING"
        await job.revoke()
        assert (await look())["state"] == "PENDING"
        await client.post("/api/revoke", json={"id": job.id})
        assert (await look())["state"] == "REVOKED"


@pytest.mark.on("sqlite", also=["redis"])
async def test_a_record_from_the_first_release_shows_what_it_has(app, tasks):
    record = {"v": 1, "id": "old", "task": "greet", "state": "SUCCESS", "step": 2, "result": "hi"}
    body = json.dumps(record | {"at": (ended := time.time())}).encode()
    await app.backend().store.write([Entry("old", "", 2, True, 600, body)])
    async with client_of(app) as client:
        job = (await client.get("/api/task?id=old")).json()
        assert (await client.get("/api/task/arguments?id=old")).json()["text"] is None
    assert (job["name"], job["result"], job["args"], job["sent"]) == ("greet", "'hi'", None, None)
    assert job["timestamp"] == pytest.approx(ended, abs=0.001)
