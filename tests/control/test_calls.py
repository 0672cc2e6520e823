"""Who is asked, who answers, and when a call returns."""

import asyncio
import sys

import pytest

from aqworker import App, ImproperlyConfigured, InvalidArgument
from tests.support import processes
from tests.support.admin import PATIENT
from tests.support.marks import EVERY_BROKER
from tests.support.waiting import lines, until

PONG = {"ok": "pong"}
FOREVER = 3600  # a call that waited this out would fail the test


async def start_nodes(start_worker, *names, **settings):
    return await asyncio.gather(*(start_worker("-n", each, "-c", 1, **settings) for each in names))


def nodes(replies):
    return [node for reply in replies for node in reply]


@EVERY_BROKER
async def test_a_call_returns_when_all_who_are_meant_have_answered(app, start_worker):
    ping = app.control.ping
    assert await ping(timeout=FOREVER) == []
    assert await app.control.inspect(timeout=FOREVER).stats() == {}
    await start_nodes(start_worker, "a1@x", "a2@x", "b@y")

    replies = await ping(timeout=FOREVER)
    assert (replies, replies.missing) == ([{"a1@x": PONG}, {"a2@x": PONG}, {"b@y": PONG}], [])
    assert nodes(await ping("b@y", timeout=FOREVER)) == ["b@y"]
    assert nodes(await ping(pattern="a*", timeout=FOREVER)) == ["a1@x", "a2@x"]
    assert nodes(await ping([], timeout=FOREVER)) == []
    assert len(await ping(limit=2, timeout=FOREVER)) == 2
    replies = await app.control.inspect(["a1@x", "nobody@x"], FOREVER).ping()
    assert (replies, replies.missing) == ({"a1@x": PONG}, ["nobody@x"])

    heard = asyncio.Queue()
    for callback in (heard.put, heard.put_nowait):
        await app.control.broadcast("ping", callback=callback, pattern="b@?", timeout=FOREVER)
        assert heard.get_nowait() == {"b@y": PONG}
    everyones = await asyncio.gather(*(ping(timeout=FOREVER) for _ in range(30)))
    assert {len(replies) for replies in everyones} == {3}

    assert await app.control.shutdown(destination="a1@x") == []
    stopping = await app.control.shutdown(pattern="b*", **PATIENT)
    assert stopping == [{"b@y": {"ok": "shutting down"}}]

    async def one_is_left():
        return nodes(await ping()) == ["a2@x"]

    await until(one_is_left)


@pytest.mark.faults
@EVERY_BROKER
async def test_a_silent_worker_is_named_and_holds_up_no_call_to_another(
    app, start_worker, log, gate
):
    await start_nodes(start_worker, "fine@x", "stuck@x")
    await app.control.add_consumer("trap", destination="stuck@x", **PATIENT)
    await app.control.ping(timeout=FOREVER)
    await app.send("block_loop", [log, gate], queue="trap")
    await until(lambda: lines(log))

    assert nodes(await app.control.ping("fine@x", timeout=FOREVER)) == ["fine@x"]
    replies = await app.control.ping(timeout=2)
    assert (nodes(replies), replies.missing) == (["fine@x"], ["stuck@x"])


async def test_bad_commands_get_error_replies_and_the_worker_goes_on(
    admin, start_worker, make_backend
):
    worker = await start_worker("-c", 1)
    junk = [b"\xff", b"{}", b'{"v": 2, "command": "shutdown"}', b'{"v": 1, "command": 5}']
    await make_backend().broker.broadcast([("control", body) for body in junk])

    for command, arguments, cause in [
        ("pnig", {}, "unknown command 'pnig'. Did you mean 'ping'?"),
        ("rate_limit", {"task_name": "nope", "rate_limit": "1/s"}, "unknown task 'nope'"),
        ("rate_limit", {"task_name": "add", "rate_limit": "fast"}, "must be a rate"),
        ("rate_limit", {"task_name": "add"}, "missing a required argument: 'rate_limit'"),
        ("time_limit", {"task_name": "add", "soft": -1}, "soft must be a duration"),
        ("time_limit", {"task_name": "echo_in_thread", "hard": 1}, "cannot be stopped"),
        ("terminate", {"task_id": "a", "signal": "SIGNOPE"}, "must be a signal"),
        ("revoke", {"task_id": 5}, "'task_id' must be"),
        ("revoke_by_stamped_headers", {"headers": {}}, "at least one stamp"),
        ("pool_grow", {"n": "many"}, "'n' must be int"),
        ("pool_grow", {"n": 10**6}, "from 1 to 1024"),
        ("pool_shrink", {}, "from 1 to 1024, not 0"),
        ("autoscale", {"max": 1, "min": 2}, "min must be from 0 to max"),
        ("pool_restart", {}, "worker_pool_restarts"),
        ("add_consumer", {"queue": ""}, "1 to 200 bytes"),
        ("registered", {"attributes": ["colour"]}, "'colour' is not a task option"),
        ("misbehave", {"how": "raise"}, "OSError: cannot use"),
        ("misbehave", {"how": "return"}, "cannot be sent"),
    ]:
        error = (await admin.tell("broadcast", command, arguments))["error"]
        assert cause in error
        assert ":guest@" not in error
        assert "hunter2" not in error
    assert await admin.ask("revoked") == []
    assert worker.log.count("ignored a control message") == len(junk)


async def test_bad_options_are_refused_by_the_caller():
    control = App(broker="redis://127.0.0.1:1").control
    for options, cause in [
        ({"timeout": 0}, "timeout"),
        ({"limit": 0}, "limit"),
        ({"destination": [1]}, "destination"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            await control.ping(**options)
    with pytest.raises(InvalidArgument, match="signal"):
        await control.terminate("a", signal="SIGNOPE")


async def test_custom_commands(admin, sample, start_worker, log, gate):
    await start_worker("-c", 1)
    await sample.app.enqueue_many([sample.hold.call(log, gate)] * 10)
    await admin.until_reserved(1)
    assert await admin.ask("ask", "current_prefetch_count") == {"prefetch_count": 4}
    reply = await admin.tell("broadcast", "increase_prefetch_count", {"n": 3})
    assert reply == {"ok": "prefetch count incremented"}
    assert await admin.ask("ask", "current_prefetch_count") == {"prefetch_count": 7}
    await admin.until_reserved(4)


@pytest.mark.parametrize("pool", ["processes", "threads", "solo"])
async def test_control_answers_while_every_slot_is_busy_and_during_shutdown(
    admin, start_worker, app, log, gate, tmp_path, pool
):
    (tmp_path / "busy.py").write_text(BUSY)
    worker = await start_worker("-c", 1, "-P", pool, app="busy")
    for name in ("busy.spin", "busy.wait"):
        await app.send(name, [log, gate])
    await until(lambda: len(lines(log)) == 2)
    assert len(await admin.ask("active")) == 2

    assert await admin.tell("shutdown") == {"ok": "shutting down"}

    async def is_shutting_down():
        return "shutting down" in (await admin.tell("add_consumer", "late")).get("error", "")

    await until(is_shutting_down)
    assert len(await admin.ask("active")) == 2
    gate.touch()
    assert await worker.exit_status() == 0
    assert (await app.control.ping(timeout=FOREVER)) == []


BUSY = """
from aqworker import App
from tests.support.sample import hold, note

app = App()
app.task(hold.function, name="busy.wait")

@app.task
def spin(log, gate):
    note(log)
    while not gate.exists():
        sum(range(1000))
"""


@pytest.mark.on("redis", "amqp", also=["postgres"])
async def test_control_resumes_after_the_connections_drop(proxy, app, start_worker):
    await start_worker("-c", 1)
    for _ in range(2):

        async def answered():
            try:
                return await app.control.ping()
            except ConnectionError:
                return None

        await until(answered)
        proxy.cut()


@pytest.mark.on("amqp")
async def test_a_durable_control_queue_keeps_a_command_for_a_worker_that_is_away(
    proxy, make_app, start_worker, rabbit_server
):
    worker = await start_worker("-c", 1, control_queue_durable=True)
    proxy.go_down()
    direct = make_app(broker_url=rabbit_server.url)

    async def is_away():
        return not await direct.control.ping(timeout=0.1)

    await until(is_away)
    await direct.control.shutdown()
    proxy.come_up()
    assert await worker.exit_status() == 0


async def test_contradictory_or_impossible_control_queue_settings_are_refused():
    with pytest.raises(ImproperlyConfigured, match="cannot both be set"):
        App(control_queue_durable=True, control_queue_exclusive=True)
    with pytest.raises(ImproperlyConfigured, match="needs RabbitMQ"):
        await App(broker="redis://127.0.0.1:1", control_queue_durable=True).control.ping()


@pytest.mark.on("amqp", also=["sqlite", "redis", "postgres"])
async def test_the_example_admin_script(sample, start_worker, conf, tmp_path):
    await start_nodes(start_worker, "w1@x", "w2@x")
    await sample.app.control.cancel_consumer("default", destination="w2@x", **PATIENT)
    await (await sample.add.enqueue(1, 2)).result(20)
    url = conf["broker_url"].replace("amqp://guest:guest@127.0.0.1", "pyamqp://guest@localhost")
    env = processes.environment(namespace=conf["namespace"])
    script = processes.ROOT / "examples/admin.py"
    done = await processes.run(sys.executable, script, url, cwd=tmp_path, env=env)
    assert done.stdout.splitlines() == [
        "online: w1@x, w2@x",
        "w1@x consumes: default, mail",
        "w1@x has started: add x1",
        "w2@x has started: nothing",
    ]
