"""The options of `aqworker run`."""

import json
import os
import signal

import pytest

from aqworker import InvalidArgument
from tests.support.processes import SAMPLE
from tests.support.waiting import lines, results

pytestmark = pytest.mark.on("redis", also=["postgres"])

PLUGINS = """
import os, threading
import aqworker
app = aqworker.App()

@app.task
def where(): return [os.getpid(), threading.current_thread().name]

class Labelled(aqworker.ThreadPool):
    async def run(self, call):
        def labelled():
            threading.current_thread().name = "labelled"
            return call()
        return await super().run(labelled)

class AlwaysTwo(aqworker.Autoscaler):
    def desired(self, demand, current): return 2
"""


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    info = tmp_path / "my_pools-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: my-pools\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[aqworker.pools]\nlabelled = plugins:Labelled\n")


@pytest.mark.parametrize(
    ("flag", "setting", "thread"),
    [
        ("prefork", "", "MainThread"),
        ("prefork", "threads", "aqworker-task"),
        ("processes", "threads", "MainThread"),
        ("Solo", "", "aqworker-task"),
        ("gevent", "", "aqworker-task"),
        ("plugins:Labelled", "", "labelled"),
        ("labelled", "", "labelled"),
    ],
)
async def test_the_pool_decides_where_plain_functions_run(
    app, start_worker, plugins, flag, setting, thread
):
    worker = await start_worker("-c", 1, "-P", flag, app="plugins", worker_pool=setting)
    pid, name = await (await app.send("plugins.where")).result(20)
    assert name.startswith(thread)
    assert (pid == worker.pid) == (thread != "MainThread")
    assert ("no gevent pool" in worker.log) == (flag == "gevent")


async def test_a_custom_autoscaler_has_its_own_rule(admin, start_worker, plugins):
    await start_worker("--autoscale", "1,5", app="plugins", worker_autoscaler="plugins:AlwaysTwo")
    await admin.until_children(2)


async def test_by_default_the_pool_has_the_cpus_and_c_also_caps_coroutines(admin, start_worker):
    for flags, pool, coroutines in (([], len(os.sched_getaffinity(0)), 100), (["-c", 1], 1, 1)):
        worker = await start_worker(*flags)
        stats = await admin.ask("stats")
        assert 1 <= len(stats["pool"]["processes"]) == stats["pool"]["max-concurrency"] <= pool
        assert stats["coroutines"]["max"] == coroutines
        worker.signal(signal.SIGTERM)
        await worker.exit_status()


async def test_queues_and_modules_can_be_added_and_left_out(admin, app, start_worker, tmp_path):
    (tmp_path / "extra.py").write_text(
        f"from {SAMPLE} import app\n@app.task(queue='own')\ndef seven(): return 7"
    )
    settings = {"task_queues": "listed, unwanted", "task_create_missing_queues": "no"}
    await start_worker("-c", 1, "-I", "extra", "-X", "unwanted,mail", **settings)
    assert [each["name"] for each in await admin.ask("active_queues")] == [
        "default",
        "listed",
        "own",
    ]
    assert await (await app.send("extra.seven", queue="own")).result(20) == 7

    assert "not in task_queues" in (await admin.tell("add_consumer", "typo"))["error"]
    app.conf.task_create_missing_queues = False
    with pytest.raises(InvalidArgument, match="'typo' is not in task_queues"):
        await app.send("add", queue="typo")


async def test_children_are_replaced_by_count_and_log_to_a_file_for_their_index(
    sample, start_worker, tmp_path
):
    flags = ["-n", "w1@x", "-c", 1, "--max-tasks-per-child", 2, "-f", "logs/%n%I.log"]
    # With a long lease, no stall of the machine adds a warning to the log.
    await start_worker(*flags, "--log-format", "JSON", wait=False, worker_lease=120)
    pids = await results(await sample.app.enqueue_many([sample.pid.call()] * 4))
    assert pids[0] == pids[1] != pids[2] == pids[3]

    on_loop = await sample.chatter.enqueue("two\nlines")
    in_pool = await sample.chatter_in_pool.enqueue("from a child")
    await results([on_loop, in_pool])
    assert sorted(path.name for path in (tmp_path / "logs").iterdir()) == ["w1-1.log", "w1.log"]
    banner, main = map(json.loads, lines(tmp_path / "logs/w1.log"))
    (child,) = map(json.loads, lines(tmp_path / "logs/w1-1.log"))
    assert "node    w1@x" in banner["message"]
    assert (main["message"], main["level"], main["task_id"]) == (
        "two\nlines",
        "WARNING",
        on_loop.id,
    )
    assert (child["task_name"], child["customer"]) == ("chatter_in_pool", 7)
    assert child["pid"] not in (*pids, main["pid"])


async def test_a_child_is_replaced_after_a_task_that_leaves_it_too_large(sample, start_worker):
    await start_worker("-c", 1, "--max-memory-per-child", "150 MB")
    pids = await results(await sample.app.enqueue_many(map(sample.swell.call, (1, 200, 1, 1))))
    assert pids[0] == pids[1] != pids[2] == pids[3]


@pytest.mark.on("sqlite")
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--autoscale 1,2,3", "must be MAX or MAX,MIN"),
        ("--autoscale 0", "must be MAX or MAX,MIN"),
        ("-c 0", "whole number of 1 or more"),
        ("-P thread", "Did you mean 'threads'"),
        ("-P json:JSONDecoder", "must be a subclass of aqworker.Pool"),
        ("-P threads", "cannot stop a task"),
        ("-P solo --max-tasks-per-child 1", "needs the processes pool"),
        ("--max-memory-per-child lots", "number of KiB"),
        ("--log-format xml", "text or json"),
        ("-n w@%x", "It can use %h"),
        ("-X default,mail", "at least one queue"),
        ("-I nowhere", "no such module"),
        ("-f notes.txt/w.log", "cannot log to"),
        ("--pidfile notes.txt", "is not a pid file"),
        ("-c 1 -S notes.txt", "cannot read the state file"),
    ],
)
async def test_a_bad_option_is_a_usage_error_of_one_line(cli, tmp_path, flags, cause):
    (tmp_path / "notes.txt").write_text("precious")
    (line,) = (await cli("-A", SAMPLE, "run", *flags.split(), status=2)).stderr.splitlines()
    assert cause in line
    assert (tmp_path / "notes.txt").read_text() == "precious"


@pytest.mark.on("sqlite")
async def test_time_limits_from_flags_apply_to_both_kinds_of_task(cli, start_worker, log, gate):
    await start_worker("-c", 1, "--soft-time-limit", "100ms", "--time-limit", "20")
    for name in ("hold", "hold_in_pool"):
        done = await cli("call", name, "-a", json.dumps([str(log), str(gate)]), "-w", status=1)
        assert "SoftTimeLimitExceeded" in done.stderr
