"""Tasks in the process pool."""

import asyncio
import os
import signal
import sys

import pytest

from aqworker import ImproperlyConfigured, Progress, TaskFailed, group
from tests.support import processes
from tests.support.processes import is_gone
from tests.support.values import STANDARD, same
from tests.support.waiting import lines, results, until, until_letters

pytestmark = pytest.mark.on("sqlite")


def pids(log):
    return [
        int(word)
        for line in lines(log)
        for word in line.split()
        if word.isdigit() and len(word) < 10
    ]


async def test_values_are_the_same_on_the_loop_in_a_thread_and_in_the_pool(sample):
    async with sample.app.worker(worker_concurrency=1):
        for task in (sample.echo, sample.echo_in_thread, sample.echo_in_pool):
            assert same(await (await task.enqueue(STANDARD)).result(20), STANDARD)
        large = "x" * 5_000_000
        assert await (await sample.echo_in_pool.enqueue(large)).result(20) == large


async def test_a_pool_task_steers_its_fate_as_a_coroutine_does(sample):
    async with sample.app.worker(worker_concurrency=1):
        jobs = {
            how: await sample.flaky_in_pool.enqueue(how)
            for how in ("os", "later", "value", "reject")
        }
        assert await results([jobs["os"], jobs["later"]]) == [2, 2]
        letters = await until_letters(sample.app, 2)
        with pytest.raises(TaskFailed, match="SystemExit: 3"):
            await (await sample.exit_in_pool.enqueue()).result(20)
    assert [(each.reason, each.attempt) for each in letters] == [("failed", 1), ("rejected", 1)]


async def test_a_crash_costs_one_child_and_no_attempt(sample, log, gate, tmp_path):
    async with sample.app.worker(worker_concurrency=2):
        bystander = await sample.hold_in_pool.enqueue(log, gate)
        await until(lambda: lines(log))
        assert await (await sample.kill_own_process.enqueue(tmp_path / "once", 1)).result(20) == 1
        with pytest.raises(TaskFailed, match="WorkerLost: its pool process was killed by SIGKILL"):
            await (await sample.kill_own_process.enqueue(tmp_path / "always")).result(30)
        gate.touch()
        assert await bystander.result(20) == 1
    assert (len(lines(log)), len(lines(tmp_path / "always"))) == (1, 3)
    assert [letter.reason for letter in await sample.app.dead_letters.list()] == ["crashed"]


async def test_what_cannot_leave_a_child_ends_as_an_ordinary_failure(sample):
    types = {"raise": "Unpicklable", "cancel": "CancelledError", "return": "InvalidArgument"}
    async with sample.app.worker(worker_concurrency=1):
        for how, type_name in types.items():
            with pytest.raises(TaskFailed, match=type_name) as caught:
                await (await sample.end_badly.enqueue(how)).result(20)
            assert how == "return" or "in end_badly" in caught.value.traceback


async def test_a_member_that_always_kills_its_child_fails_its_fan_in(sample, log):
    fan_in = group(sample.echo.call(1), sample.kill_own_process.call(log)).then(sample.echo)
    async with sample.app.worker(worker_concurrency=1, task_max_crashes=1):
        with pytest.raises(TaskFailed, match="WorkerLost"):
            await (await fan_in.enqueue()).result(30)


async def test_a_child_that_dies_while_idle_is_replaced(sample):
    async with sample.app.worker(worker_concurrency=1):
        first = await (await sample.pid.enqueue()).result(20)
        os.kill(first, signal.SIGKILL)
        assert await (await sample.pid.enqueue()).result(20) != first


async def test_a_hard_limit_kills_one_child_with_its_subprocesses(sample, log, gate, tmp_path):
    async with sample.app.worker(worker_concurrency=2):
        bystander = await sample.hold_in_pool.enqueue(log, gate)
        with pytest.raises(TaskFailed, match="TimeLimitExceeded"):
            await (await sample.app.send("overrun", [tmp_path / "spin"])).result(20)
        child, helper = pids(tmp_path / "spin")
        await until(lambda: is_gone(child) and is_gone(helper))
        assert await (await sample.square.enqueue(3)).result(20) == 9
        gate.touch()
        assert await bystander.result(20) == 1
    assert len(lines(log)) == 1


async def test_a_soft_limit_is_raised_in_the_task_and_spares_the_child(sample, caplog):
    caplog.set_level("DEBUG", "sample")  # so that the alarm often finds it sending a log record
    async with sample.app.worker(worker_concurrency=1):
        child = await (await sample.pid.enqueue()).result(20)
        for _ in range(3):
            assert await (await sample.tidy_up.enqueue(True)).result(20) == "tidied"
        with pytest.raises(TaskFailed, match="SoftTimeLimitExceeded"):
            await (await sample.tidy_up.enqueue(False)).result(20)
        assert await (await sample.pid.enqueue()).result(20) == child


async def test_a_child_knows_its_job_and_reports_progress(sample, gate):
    async with sample.app.worker(worker_concurrency=1):
        job = await sample.report.options(stamps={"a": 1}).enqueue(gate)
        async with asyncio.timeout(20):
            async for status in job.watch():
                if status.progress == Progress(10_000, 20_000, "halfway"):
                    gate.touch()
    assert status.progress == Progress(20_000, 20_000)
    assert await job.result() == {
        "id": job.id,
        "attempt": 1,
        "stamps": {"a": 1},
        "queue": "default",
    }


async def test_a_childs_log_records_reach_the_workers_handlers(sample, caplog):
    async with sample.app.worker(worker_concurrency=1):
        job = await sample.chatter_in_pool.enqueue("100%s sure")
        await job.result(20)
    (record,) = [record for record in caplog.records if record.name == "sample"]
    assert (record.getMessage(), record.exc_info[0]) == ("100%s sure", KeyError)
    assert (record.task_name, record.task_id, record.customer) == ("chatter_in_pool", job.id, 7)
    assert record.process != os.getpid()


@pytest.mark.on("sqlite", also=["redis", "amqp", "postgres"])
async def test_a_child_enqueues_with_the_workers_settings(sample, log, gate):
    gate.touch()
    async with sample.app.worker(worker_concurrency=1):
        inner_id = await (await sample.delegate.enqueue(log, gate)).result(20)
        await until(lambda: lines(log) == [f"{inner_id} {os.getpid()}"])


@pytest.mark.on("sqlite", also=["redis", "amqp", "postgres"])
async def test_a_task_sent_by_name_finds_the_pool_at_no_cost_in_attempts(sample, app, log, gate):
    gate.touch()
    async with sample.app.worker(worker_concurrency=1):
        assert await (await app.send("hold_in_pool", [log, gate])).result(20) == 1
    assert os.getpid() not in pids(log)


async def test_children_and_their_subprocesses_die_with_a_killed_worker(sample, start_worker, log):
    worker = await start_worker("-c", 2)
    children = worker.children()
    await sample.spin_with_helper.enqueue(log)
    await until(lambda: lines(log))
    worker.kill()
    await until(lambda: all(map(is_gone, [*children, *pids(log)])))


async def test_a_pool_task_that_cannot_be_imported_fails_the_start_and_names_the_fix(app):
    @app.task
    def local() -> None: ...

    with pytest.raises(ImproperlyConfigured, match=r"cannot import the task .*local.*top level"):
        async with app.worker(worker_concurrency=1):
            pass


SCRIPT = """
import asyncio, dataclasses
from aqworker import App

app = App()

@dataclasses.dataclass
class Box:
    value: int

@app.task
def double(box: Box) -> Box:
    return Box(2 * box.value)

async def main():
    job = await double.enqueue(Box(21))
    async with app.worker(worker_concurrency=1):
        print(double.name, await job.result(20))
"""


@pytest.mark.parametrize("how", [["my-script.py"], ["-m", "my-script"]], ids=["path", "module"])
async def test_a_script_works_with_a_main_guard_and_is_told_to_add_one(conf, tmp_path, how):
    script, env = tmp_path / "my-script.py", processes.environment(**conf)
    script.write_text(f'{SCRIPT}\nif __name__ == "__main__":\n    asyncio.run(main())')
    done = await processes.run(sys.executable, *how, cwd=tmp_path, env=env)
    assert (done.stdout, done.stderr) == ("my-script.double Box(value=42)\n", "")

    script.write_text(f"{SCRIPT}\nasyncio.run(main())")
    done = await processes.run(sys.executable, *how, cwd=tmp_path, env=env)
    assert done.stderr.strip().endswith('Put that part under `if __name__ == "__main__":`')


async def test_a_closed_stdout_does_not_fail_a_task(sample, log):
    async with sample.app.worker(worker_concurrency=1):
        await (await sample.print_to_nobody.enqueue(log)).result(20)
    assert len(lines(log)) == 1
