"""`aqworker call`, `result` and `signal`."""

import json
from datetime import date

import pytest

from aqworker import current_job
from tests.support.marks import ANY_STORE
from tests.support.waiting import until_state


@ANY_STORE
async def test_call_and_result(cli, sample):
    job_id = (await cli("call", "add", "--args", "[2]", "--kwargs", '{"y": 3}')).stdout.strip()
    assert "it is PENDING" in (await cli("result", job_id, "--timeout", "0", status=1)).stderr
    async with sample.app.worker(worker_concurrency=1):
        assert (await cli("result", job_id)).stdout == "5\n"
        failed = await cli("call", "fail", "--wait", "--traceback", status=1)
    assert "raise ValueError(text)" in failed.stderr
    assert failed.stderr.endswith("failed with ValueError: boom\n")


@pytest.mark.on("amqp")
async def test_call_can_wait_with_no_store_and_result_says_that_it_needs_one(cli, sample):
    thumb = '[{"path": "a", "made": "2030-01-01T00:00:00Z"}, "b"]'
    async with sample.app.worker(worker_concurrency=1):
        done = await cli("call", "rename", "--args", thumb, "--countdown", "100ms", "--wait")
    assert json.loads(done.stdout) == {"path": "b", "made": "2030-01-01T00:00:00Z"}
    assert "needs a store" in (await cli("result", "some-id", status=2)).stderr


@pytest.mark.on("sqlite", also=["redis", "postgres"])
async def test_a_signal_wakes_a_job_that_shows_what_it_waits_for(cli, app):
    @app.task
    async def ship() -> int:
        return (await current_job().wait_for("due", date)).year

    async with app.worker():
        await until_state(job := await ship.enqueue(), "WAITING")
        assert "the signal 'due'" in (await cli("result", job.id, "-t", "0", status=1)).stderr
        bad = await cli("signal", job.id, "due", "--value", "soon", status=2)
        assert "--value must be JSON" in bad.stderr
        await cli("signal", job.id, "due", "--value", '"2030-01-31"')
        assert await job.result(10) == 2030
    assert "has ended" in (await cli("signal", job.id, "due", status=1)).stderr
