"""What a task with `hide_arguments` is given or returns reaches no operator unasked."""

import logging

import pytest

from aqworker import group
from aqworker.monitor.monitor import Monitor

pytestmark = pytest.mark.on("redis", also=["postgres"])


@pytest.fixture
def login(app):
    @app.task(name="login", hide_arguments=True)
    async def login(password: str) -> str:
        return f"token of {password}"

    return login


async def until_successes(events, count):
    heard = []
    while sum(each["type"] == "task-succeeded" for each in heard) < count:
        heard.append(await anext(events))
    return heard


async def test_the_result_is_in_no_event_and_no_log(app, make_app, login, caplog):
    caplog.set_level(logging.DEBUG, "aqworker")
    async with app.worker(), app.events.subscribe("task-*", enable=True) as events:
        for sender in (app, make_app()):
            job = await sender.send("login", ["hunter2"])
            heard = await until_successes(events, 1)
            assert heard[-1]["result"] == "'<hidden>'"
            assert "hunter2" not in f"{heard} {caplog.text}"
            assert await job.result(10) == "token of hunter2"


async def test_a_monitor_hides_a_result_that_it_finds_in_the_store(app, make_app, login, double):
    async with app.worker():
        secret, plain = await login.enqueue("hunter2"), await double.enqueue(2)
        await secret.result(10), await plain.result(10)
    async with Monitor(make_app()) as monitor:
        assert (await monitor.jobs.look_up(secret.id)).result == "'<hidden>'"
        async with app.worker():
            await monitor.refresh()
            assert (await monitor.jobs.look_up(secret.id)).result == "'<hidden>'"
            assert (await monitor.jobs.look_up(plain.id)).result == "4"


async def test_the_result_stays_hidden_in_the_steps_that_follow(app, login, double):
    @app.task
    async def echo(value: object) -> object:
        return value

    async with app.worker(), app.events.subscribe("task-*", enable=True) as events:
        await login.call("hunter2").then(echo).then(echo).enqueue()
        late = double.options(countdown=0.2).call(1)
        await group(login.call("hunter2"), late).then(echo).enqueue()
        assert "hunter2" not in str(await until_successes(events, 6))
