import asyncio
import socket
import threading

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from aqworker import ImproperlyConfigured, TaskFailed
from aqworker.drivers.sqlite.broker.consumer import SqliteConsumer
from tests.support.marks import ANY_BROKER
from tests.support.servers import free_port
from tests.support.waiting import until

pytestmark = [ANY_BROKER, pytest.mark.slow]


class Probe:
    def __init__(self):
        self.port = free_port()
        self._client = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False)

    def get(self, path):
        return self._client.get(path)

    async def until(self, path, status):
        def answer():
            try:
                response = self.get(path)
            except httpx.ConnectError:
                return None
            return response.status_code == status and response.text

        return await until(answer)


@pytest.fixture
def probe():
    return Probe()


async def test_metrics_count_tasks_by_outcome(app, double, probe):
    @app.task(name='odd "name"\n')
    async def fail() -> None:
        raise ValueError

    async with app.worker(hostname="w@h", worker_http_port=probe.port, task_unknown_grace=0):
        await (await double.enqueue(1)).result(10)
        for job in (await fail.enqueue(), await app.send("nobody.knows")):
            with pytest.raises(TaskFailed):
                await job.result(10)
        families = text_string_to_metric_families(probe.get("/metrics").text)
        assert [probe.get(path).status_code for path in ("/healthz", "/readyz", "/")] == [
            200,
            200,
            404,
        ]
    samples = {
        (sample.name.removeprefix("aqworker_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert samples["tasks_total", "succeeded", double.name] == 1
    assert samples["tasks_total", "failed", double.name] == 0
    assert samples["tasks_total", "failed", fail.name] == 1
    assert samples["tasks_total", "failed", "(unknown)"] == 1
    assert samples["task_runtime_seconds_count", double.name] == 1
    assert samples["task_queue_wait_seconds_sum", double.name] > 0
    assert samples["slots", "coroutines", "w@h"] == 100
    assert ("loop_lag_seconds", "w@h") in samples
    assert samples["queue_paused", "default"] == 0


@pytest.mark.on("redis")
async def test_metrics_show_which_of_the_workers_queues_are_paused(app, probe):
    async with app.worker(queues=["a", "b"], worker_http_port=probe.port):
        await app.queues.pause("a")
        lines = probe.get("/metrics").text.splitlines()
    assert [line for line in lines if line.startswith("aqworker_queue_paused")] == [
        'aqworker_queue_paused{queue="a"} 1.0',
        'aqworker_queue_paused{queue="b"} 0.0',
    ]


@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_an_outage_makes_a_worker_unready_but_not_unhealthy(proxy, app, admin, probe):
    async with app.worker(worker_http_port=probe.port):
        proxy.go_down()
        assert "cannot reach" in await probe.until("/readyz", 503)
        assert probe.get("/healthz").status_code == 200
        proxy.come_up()
        await probe.until("/readyz", 200)
        await admin.tell("cancel_consumer", "default")
        assert "no queue" in probe.get("/readyz").text


@pytest.mark.on("sqlite")
async def test_a_blocked_loop_is_unhealthy(app, probe):
    looking, free = asyncio.Event(), threading.Event()

    @app.task
    async def block() -> None:
        await looking.wait()
        free.wait(20)

    async def look():
        try:
            return await probe.until("/healthz", 503)
        finally:
            free.set()

    async with app.worker(worker_http_port=probe.port, worker_health_timeout=0.1):
        await block.enqueue()
        looking.set()
        assert "loop has been blocked" in await asyncio.to_thread(asyncio.run, look())
        await probe.until("/healthz", 200)


@pytest.mark.on("sqlite")
async def test_stuck_fetching_is_unhealthy(make_app, probe, monkeypatch):
    app = make_app(broker_connection_timeout=0.1, worker_health_timeout=0.5)
    app.conf.broker_connection_retry_on_startup = True
    monkeypatch.setattr(SqliteConsumer, "fetch", lambda *_: asyncio.Future())
    async with app.worker(worker_http_port=probe.port):
        await until(lambda: "fetching has been stuck" in probe.get("/healthz").text)


@pytest.mark.on("sqlite")
async def test_the_port_is_on_loopback_and_one_in_use_is_an_error(app, probe):
    async with app.worker(worker_http_port=probe.port):
        with socket.create_server(("127.0.0.2", probe.port)):  # which a wildcard would prevent
            pass
        with pytest.raises(ImproperlyConfigured, match=f"port {probe.port}: Address already"):
            async with app.worker(worker_http_port=probe.port):
                pass
