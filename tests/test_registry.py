"""Task sets, and the app factories that include them."""

import sys

import pytest

from aqworker import App, ImproperlyConfigured, TaskSet, current_job
from aqworker.cli.app_source import AppSource
from aqworker.testing import Harness
from tests.support import processes
from tests.support.waiting import until_stats

pytestmark = pytest.mark.on("sqlite")

BILLING = """
from aqworker import TaskSet

tasks = TaskSet()

@tasks.resource
def rate():
    yield 2

@tasks.task(name="charge")
def charge(amount: int) -> int:
    return record.enqueue_sync(amount * rate.get()).result_sync(20)

@tasks.task
async def record(amount: int) -> int:
    return amount
"""
FACTORY = """
import os
from aqworker import App, Middleware
import billing

made = globals().get("made", [])  # which a reload keeps

def create_app(plain=False):
    app = App("shop")
    app.include(billing.tasks)
    if not plain:
        app.add_middleware(Middleware())

        @app.resource
        async def model():
            yield os.urandom(8)

        @app.task(name="inner")
        async def inner():
            await billing.record.enqueue(0)
            return model.get()

        made.append(app)

        @app.task(name="connected")
        async def connected():
            return [each._client.has_been_used for each in made]

    return app
"""
EMBEDDED = """
import asyncio, billing, factory

async def main():
    async with factory.create_app(plain=True).worker(worker_concurrency=1):
        print(await (await billing.charge.enqueue(4)).result(20))

asyncio.run(main())
"""


@pytest.fixture
def tasks():
    return TaskSet()


@pytest.fixture
def where(tasks):
    @tasks.task(name="where")
    async def where() -> str:
        return current_job().queue

    return where


@pytest.fixture
def project(tmp_path):
    (tmp_path / "billing.py").write_text(BILLING)
    (tmp_path / "factory.py").write_text(FACTORY)


async def test_a_task_with_no_app_can_be_called_and_says_why_it_cannot_be_sent(where):
    assert await where() == "default"
    with pytest.raises(ImproperlyConfigured, match=r"belongs to no app yet.*app\.include"):
        await where.enqueue()


async def test_what_is_declared_before_and_after_the_include_runs(app, tasks, where):
    elsewhere = where.options(queue="late")
    app.include(tasks)

    @tasks.resource
    async def greeting():
        yield "hello"

    @tasks.task(queue="late")
    async def greet(queue: str) -> str:
        return f"{greeting.get()} {queue}"

    async with app.worker():
        assert await (await elsewhere.call().then(greet).enqueue()).result(20) == "hello late"


async def test_the_newest_app_sends_except_in_another_ones_task(make_app, tasks, where):
    old, new = make_app(task_default_queue="old"), make_app(task_default_queue="new")

    @tasks.task(name="relay")
    async def relay() -> str:
        return await (await where.enqueue()).result(20)

    old.include(tasks)
    new.include(tasks)
    await where.enqueue()
    await until_stats(new, "new", ready=1)
    async with old.worker():
        assert await (await old.tasks["relay"].enqueue()).result(20) == "old"


async def test_a_harness_gets_the_tasks_even_if_a_newer_app_exists(make_app, tasks, where):
    (tested := make_app()).include(tasks)
    (newest := make_app()).include(tasks)
    with Harness(tested) as harness:
        await where.enqueue()
        assert len(harness.enqueued(where)) == 1
    assert where.call()._client is newest._client


def test_with_apps_of_two_names_the_sender_has_to_choose(tasks, where):
    eu, us = App("eu"), App("us")
    eu.include(tasks)
    us.include(tasks)
    with pytest.raises(ImproperlyConfigured, match=r"in the apps 'eu' and 'us'.*app\.tasks"):
        where.call()
    eu.tasks["where"].call()


def test_a_set_cannot_take_a_name_that_the_app_has(tasks, where):
    app = App()
    app.task(lambda: 0, name="where")
    with pytest.raises(ImproperlyConfigured, match="'where' is taken"):
        app.include(tasks)
    with pytest.raises(ImproperlyConfigured, match="takes a TaskSet"):
        app.include("billing.tasks")


async def test_a_worker_and_its_pool_call_a_factory_again_after_a_reload(
    project, app, start_worker, tmp_path
):
    await start_worker("-c", 1, app="factory:create_app()", worker_pool_restarts=True)
    assert await (await app.send("charge", [4])).result(20) == 8
    model = await (await app.send("inner")).result(20)
    (tmp_path / "billing.py").write_text(BILLING.replace("yield 2", "yield 30"))
    (reply,) = await app.control.pool_restart(reload=True, reply=True, timeout=20)
    assert "error" not in str(reply)
    assert await (await app.send("charge", [4])).result(20) == 120
    assert await (await app.send("inner")).result(20) == model  # which was not opened again
    for _ in range(2):
        await app.control.pool_restart(reload=True, reply=True, timeout=20)
        await (await app.send("inner")).result(20)
    connected = await (await app.send("connected")).result(20)
    assert (len(connected), connected[0], connected[-1]) == (4, False, True)


@pytest.mark.slow
async def test_the_pool_of_an_embedded_worker_finds_a_set_without_its_app(project, conf, tmp_path):
    env = processes.environment(**conf)
    done = await processes.run(sys.executable, "-c", EMBEDDED, cwd=tmp_path, env=env)
    assert (done.stdout, done.stderr) == ("8\n", "")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("factory", "as in -A factory:create_app"),
        ("factory:create_app('prod')", "with no arguments"),
        ("os:getcwd", "must return an App, not str"),
        ("os:getenv", "cannot call os:getenv: TypeError"),
    ],
)
def test_a_factory_that_cannot_be_used_is_explained(project, tmp_path, monkeypatch, spec, cause):
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with pytest.raises(ImproperlyConfigured, match=cause):
            AppSource(spec).load()
    finally:
        for name in ("factory", "billing"):
            sys.modules.pop(name, None)
