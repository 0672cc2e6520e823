from tests.support.dashboard import client_of
from tests.support.waiting import until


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
            "running",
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
