import os
import time
from datetime import UTC, datetime, timedelta

from tests.support.marks import EVERY_BROKER
from tests.support.waiting import lines, until


async def test_active_reserved_and_query_task(admin, sample, start_worker, log, gate):
    worker = await start_worker("-n", "w1@x", "-c", 1, "--coroutines", 2)
    before = time.time()
    on_loop = await sample.hold.enqueue(log, gate=gate)
    discreet = await sample.app.send("discreet", [log], {"gate": gate})
    in_pool = await sample.hold_in_pool.enqueue(log, gate)
    await until(lambda: len(lines(log)) == 3)
    waiting = await sample.echo.enqueue("long" * 10_000)
    await admin.until_reserved(1)

    active = {request["id"]: request for request in await admin.ask("active")}
    assert before - 1 < active[on_loop.id].pop("time_start") < time.time() + 1
    assert active[on_loop.id] == {
        "id": on_loop.id,
        "name": "hold",
        "type": "hold",
        "args": [log],
        "kwargs": {"gate": gate},
        "hostname": "w1@x",
        "acknowledged": False,
        "delivery_info": {"routing_key": "default", "priority": 0, "redelivered": False},
        "worker_pid": worker.pid,
    }
    assert [active[in_pool.id]["worker_pid"]] == worker.children()
    assert (active[discreet.id]["args"], active[discreet.id]["kwargs"]) == (
        ["<hidden>"],
        {"gate": "<hidden>"},
    )

    (reserved,) = await admin.ask("reserved")
    assert (reserved["id"], reserved["time_start"], reserved["worker_pid"]) == (
        waiting.id,
        None,
        None,
    )
    assert reserved["args"] == [("long" * 125)[:499] + "..."]

    found = await admin.ask("query_task", on_loop.id, waiting.id, "unknown")
    assert {id: state for id, (state, _) in found.items()} == {
        on_loop.id: "active",
        waiting.id: "reserved",
    }
    assert found[waiting.id] == ["reserved", reserved]


@EVERY_BROKER
async def test_scheduled_lists_each_delayed_task_once_under_a_node_that_consumes_its_queue(
    admin, sample, start_worker, log, gate
):
    await start_worker("-n", "a@x", "-c", 1, "-Q", "default")
    await start_worker("-n", "b@x", "-c", 1)
    eta = datetime.now(UTC) + timedelta(hours=1)
    later = await sample.square.options(eta=eta).enqueue(3)
    sooner = await sample.app.send("discreet", [log, gate], countdown=600)
    letter = await sample.mail.options(countdown=600).enqueue()
    await sample.add.options(countdown=600, queue="unconsumed").enqueue(1, 2)

    for _ in range(2):
        listed = await admin.inspect.scheduled()
        ids = {
            node: [each["request"]["id"] for each in entries] for node, entries in listed.items()
        }
        assert ids == {"a@x": [sooner.id, later.id], "b@x": [letter.id]}
    hidden, entry = listed["a@x"]
    assert abs(datetime.fromisoformat(entry["eta"]) - eta) < timedelta(milliseconds=1)
    assert (entry["priority"], entry["request"]["args"], entry["request"]["hostname"]) == (
        0,
        [3],
        "a@x",
    )
    assert hidden["request"]["args"] == ["<hidden>"] * 2


@EVERY_BROKER
async def test_what_a_worker_says_of_itself(admin, sample, start_worker, kind, conf):
    flags = ["-c", 2, "--coroutines", 5, "--prefetch-multiplier", 3, "--time-limit", 60]
    worker = await start_worker(*flags, "--max-tasks-per-child", 9)
    await (await sample.flaky.enqueue(2)).result(20)
    await (await sample.square.enqueue(2)).result(20)

    assert await admin.ask("ping") == {"ok": "pong"}
    registered = await admin.ask("registered")
    assert {"add", "limited [rate_limit=1/m]"} <= set(registered)
    assert len(registered) == len(sample.app.tasks)
    assert "mail [queue=mail time_limit=60.0]" in await admin.ask(
        "registered", "queue", "time_limit"
    )
    assert await admin.ask("active_queues") == [
        {"name": name, "routing_key": name, "durable": True} for name in ("default", "mail")
    ]
    assert (await admin.ask("clock"))["clock"] < (await admin.ask("clock"))["clock"]

    stats = await admin.ask("stats")
    assert (stats["total"], stats["pid"]) == ({"flaky": 2, "square": 1}, worker.pid)
    assert (stats["prefetch_count"], stats["coroutines"]) == (
        21,
        {"max": 5, "active": 0, "suspended": 0},
    )
    assert stats["pool"] == {
        "implementation": "aqworker.worker.pool.process_pool:ProcessPool",
        "max-concurrency": 2,
        "processes": sorted(worker.children(), key=stats["pool"]["processes"].index),
        "max-tasks-per-child": 9,
        "timeouts": [0, 60],
    }
    broker = stats["broker"]
    assert (broker["transport"], broker["ssl"], broker["connect_timeout"]) == (kind, False, 5)
    assert f"{broker['hostname']}:{broker['port'] or ''}".rstrip(":") in conf["broker_url"]
    expected = {
        "amqp": ("guest", "/"),
        "redis": (None, "0"),
        "postgres": ("postgres", "postgres"),
        "sqlite": (None, None),
    }[kind]
    assert (broker["userid"], broker["virtual_host"]) == expected
    assert (len(stats["rusage"]), stats["rusage"]["maxrss"] > 0) == (16, True)
    assert min(int(stats["clock"]), stats["uptime"], stats["loop_lag"]) >= 0
    assert "autoscaler" not in stats

    settings, report = await admin.ask("conf"), (await admin.ask("report"))["ok"]
    assert settings["worker_coroutines"] == 5
    assert "software -> aqworker:" in report
    assert os.uname().release in report
    assert ":guest@" not in f"{stats} {settings} {report}"
