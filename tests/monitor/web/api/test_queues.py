import asyncio
import signal

import pytest

from aqworker import Debounce, Limit, RateLimited
from aqworker.monitor import keys
from aqworker.monitor.actions import queues as actions
from tests.support.dashboard import client_of
from tests.support.marks import ANY_STORE
from tests.support.waiting import until, until_stats


@pytest.mark.on("amqp")
async def test_a_pause_with_no_store_says_how_to_set_one(app):
    async with client_of(app) as client:
        response = await client.post("/api/queues/pause", json={"queue": "default"})
    assert response.is_error
    assert "AQWORKER_STORE_URL" in response.json()["error"]


@ANY_STORE
async def test_a_queue_is_paused_and_resumed_and_the_metrics_show_it(app):
    async with app.worker(), client_of(app) as client:
        for action, report, paused in (("pause", "Paused", True), ("resume", "Resumed", False)):
            response = await client.post(f"/api/queues/{action}", json={"queue": "default"})
            assert response.json() == {"ok": f"{report} default."}
            (queue,) = (await client.get("/api/status")).json()["queues"]
            (worker,) = (await client.get("/api/workers")).json()
            assert (queue["paused"], worker["paused"]) == (paused, ["default"] * paused)
            metrics = (await client.get("/metrics")).text
            assert f'aqworker_queue_paused{{queue="default"}} {paused:.1f}' in metrics
        assert (await client.post("/api/queues/pause", json={"queue": ""})).status_code == 400


@ANY_STORE
async def test_a_backlog_is_counted_and_ages_whatever_holds_it_back(app, tasks, monkeypatch):
    monkeypatch.setattr("aqworker.monitor.monitor.POLL_INTERVAL", 0.3)

    async def nothing() -> None:
        pass

    async def forever() -> None:
        await asyncio.Event().wait()

    async def refused() -> None:
        raise RateLimited("1h")

    sent = {
        "rate": app.task(name="rate", limit=Limit(rate="1/h"))(nothing).options(),
        "room": app.task(name="room", limit=Limit(concurrency=1))(forever).options(),
        "refused": app.task(name="refused", limit=Limit(concurrency=1))(refused).options(),
        "option": app.task(name="option", rate_limit="1/h")(nothing).options(),
        "command": app.task(name="command")(nothing).options(),
        "ordered": tasks.hold.options(ordered_by="k"),
        "paused": tasks.hold.options(),
    }
    expected = {
        "rate": {"limit": 29},
        "room": {"limit": 29},
        "refused": {"limit": 30},
        "option": {"rate_limit": 29},
        "command": {"rate_limit": 29},
        "ordered": {"order": 29},
        "paused": {"pause": 30},
    }

    # Throttled tasks keep moving between the worker and the broker, and a poll may meet some twice.
    async def listed():
        queues = {each["name"]: each for each in (await client.get("/api/queues")).json()}
        return 0 < queues["option"]["prefetched"] < 29 and all(
            (each["held_back"], each["backlog"]) == (held_back, *held_back.values())
            and each["oldest_age"]
            and not each["later"]
            for name, held_back in expected.items()
            for each in [queues[name]]
        )

    async def exported():
        metrics = (await client.get("/metrics")).text
        return all(
            f'aqworker_queue_backlog{{queue="{name}"}} {count}.0' in metrics
            and f'aqworker_queue_held_back{{cause="{cause}",queue="{name}"}} {count}.0' in metrics
            and f'aqworker_queue_oldest_age_seconds{{queue="{name}"}}' in metrics
            for name, held_back in expected.items()
            for cause, count in held_back.items()
        )

    async def aged_in_the_broker():
        stats = (await app.queues.stats("option"))["option"]
        return stats.oldest_age or stats.delayed is None

    await app.queues.pause("paused")
    app.conf.task_queues = list(sent)
    async with app.worker(queues=list(sent), worker_concurrency=5), client_of(app) as client:
        await app.control.rate_limit("command", "1/h", reply=True, timeout=20)
        await app.enqueue_many([sent[q].options(queue=q).call() for q in sent for _ in range(30)])
        for condition in (listed, exported, aged_in_the_broker):
            await until(condition)


@ANY_STORE
async def test_the_busiest_keys_are_counted_or_estimated_and_hidden_ones_stay_so(
    app, tasks, monkeypatch
):
    @app.task(name="login", hide_arguments=True, limit=Limit(concurrency=1))
    async def login(user: str) -> None:
        pass

    async def busiest():
        found = (await client.get("/api/queue/keys?name=default")).json()
        return [(each["option"], each["key"], each["waiting"]) for each in found["keys"]], found

    await app.enqueue_many(
        [login.options(limit_key="ann", ordered_by="ann").call("ann") for _ in range(2)]
        + [tasks.greet.options(ordered_by="Zoë & co").call("x") for _ in range(3)]
    )
    await tasks.greet.options(debounce=Debounce("doc:1", wait="1h")).enqueue("x")
    async with client_of(app) as client:
        assert sorted((await busiest())[0]) == [
            ("debounce", "doc:1", 1),
            ("limit_key", "<hidden>", 2),
            ("ordered_by", "<hidden>", 2),
            ("ordered_by", "Zoë & co", 3),
        ]
        monkeypatch.setattr(keys, "SAMPLE", 100)
        tenants = ["big" if n % 2 else f"small-{n}" for n in range(600)]
        await app.enqueue_many([tasks.greet.options(fair_by=each).call("x") for each in tenants])
        ((option, key, waiting),), found = await busiest()
    assert (option, key, waiting) == ("fair_by", "big", pytest.approx(300, rel=0.5))
    assert "estimates" in found["notes"][0]


@pytest.mark.on("redis")
async def test_a_long_purge_goes_on_after_its_request_has_been_answered(app, tasks, monkeypatch):
    purge, may_end = app.queues.purge, asyncio.Event()

    async def slow_purge(queue):
        await may_end.wait()
        return await purge(queue)

    async def ended():
        return (await client.get("/api/queue?name=default")).json()["purge"]["count"]

    monkeypatch.setattr(actions, "PATIENCE", 0)
    monkeypatch.setattr(app.queues, "purge", slow_purge)
    await tasks.hold.enqueue()
    async with client_of(app) as client:
        answer = await client.post("/api/queues/purge", json={"queue": "default"})
        assert "Still purging" in answer.json()["ok"]
        may_end.set()
        assert await until(ended) == 1
        assert (await client.get("/api/queue?name=typo")).status_code == 404
        assert (await client.post("/api/queues/purge", json={"queue": "typo"})).status_code == 400


@pytest.mark.faults
@pytest.mark.on("redis", also=["postgres", "sqlite"])
async def test_what_a_worker_held_before_it_fell_silent_is_told(
    sample, start_worker, log, gate, monkeypatch
):
    async def notes():
        return (await client.get("/api/queue?name=default")).json()["notes"]

    monkeypatch.setattr("aqworker.monitor.workers.PATIENCE", 0)
    worker = await start_worker("-c1", worker_lease=120)
    await sample.app.enqueue_many([sample.hold.call(log, gate) for _ in range(2)])
    await until_stats(sample.app, unacked=2)
    worker.signal(signal.SIGSTOP)
    async with client_of(sample.app) as client:
        assert "Blocked workers hold about 2 more" in (await until(notes))[0]
    worker.kill_with_descendants()
