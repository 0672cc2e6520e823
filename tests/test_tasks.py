"""Declaring tasks, and calling them directly."""

import functools
import inspect
import pickle

import pytest
import tenacity
from asgiref.sync import async_to_sync, sync_to_async

from aqworker import (
    App,
    ImproperlyConfigured,
    InvalidArgument,
    Limit,
    Retry,
    TaskFailed,
    current_job,
)


async def fetch(url: str) -> str:
    """Fetch a page."""
    current_job().progress(1, 2)
    return f"{url} {current_job().attempt}"


def crunch(x: int) -> str:
    return f"{x} {current_job().task}"


def generate():
    yield


@functools.wraps(fetch)
def disguised(url):
    return fetch(url)


@functools.wraps(generate)
def disguised_generator():
    return generate()


async def forgets_to_await(url):
    return fetch(url)


class Mailer:
    def __init__(self, region):
        self.region = region

    async def send(self) -> str:
        return self.region

    __call__ = send


def with_session(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function("session", *args, **kwargs)

    return wrapper


async def test_a_direct_call_needs_no_broker_and_has_a_job():
    app = App(broker="redis://127.0.0.1:1")
    assert await app.task(fetch)("a") == "a 1"
    assert app.task(name="crunch")(crunch)(2) == "2 crunch"
    with pytest.raises(RuntimeError, match="outside a task"):
        current_job()


def test_a_task_keeps_its_functions_name_doc_and_signature():
    task = App().task(fetch)
    assert (task.name, task.__doc__) == (f"{__name__}.fetch", "Fetch a page.")
    assert inspect.signature(task) == inspect.signature(fetch)


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (fetch, {"retires": 3}, "'retires' is not a task option. Did you mean 'retry'"),
        (fetch, {"retry": 3}, r"Retry\(attempts=3\)"),
        (fetch, {"time_limit": 0}, "time_limit must be longer than zero"),
        (fetch, {"time_limit": 5, "soft_time_limit": 5}, "must be shorter"),
        (fetch, {"executor": "thread"}, "runs on the worker's loop"),
        (crunch, {"executor": "fibre"}, "'thread' or 'process'"),
        (crunch, {"executor": "thread", "time_limit": 1}, "a thread cannot be stopped"),
        (generate, {}, "generator"),
        (functools.partial(crunch, 1), {}, r"partial\(.*crunch\) has no name of its own"),
        (Mailer("eu"), {}, r"Mailer\(\) has no name of its own"),
        (Mailer, {}, "not the class Mailer"),
        (Mailer.send, {}, "Declare an instance's method"),
        (fetch, {"bind": True}, r"Call current_job\(\)"),
        (crunch, {"name": "a", "aliases": ["a"]}, "cannot also be one of its aliases"),
        (fetch, {"supplied": ["ur"]}, "not one of its parameters. Did you mean 'url'"),
        (crunch, {"aliases": 3}, "aliases must be a list of names"),
        ("a name", {}, "takes a function"),
    ],
)
def test_a_bad_declaration_fails_at_once(function, options, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        App().task(function, **options)


@App().task
def declared():
    pass


def test_a_task_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(declared)) is declared


def test_celerys_methods_lead_to_ours():
    with pytest.raises(AttributeError, match=r"Use await task\.enqueue"):
        declared.delay()


def test_two_functions_cannot_share_a_name():
    app = App()
    app.task(fetch, name="job")
    app.task(fetch, name="job")
    with pytest.raises(ImproperlyConfigured, match="'job' is taken"):
        app.task(crunch, name="job")


def test_closures_from_one_factory_cannot_share_a_name():
    app = App()

    def make(factor):
        return app.task(lambda x: x * factor)

    make(2)
    with pytest.raises(ImproperlyConfigured, match="is taken"):
        make(3)


@pytest.mark.parametrize(
    "make",
    [lambda region: Mailer(region).send, Mailer, lambda region: functools.partial(fetch, region)],
    ids=["methods", "objects", "partials"],
)
def test_two_callables_of_one_function_cannot_share_a_name(make):
    app, first = App(), make("eu")
    app.task(first, name="send")
    app.task(first, name="send")
    with pytest.raises(ImproperlyConfigured, match="'send' is taken by another"):
        app.task(make("us"), name="send")


def test_one_function_cannot_have_two_sets_of_options_under_one_name():
    app = App()
    app.task(fetch, retry=Retry(5), limit=Limit(concurrency=1))
    app.task(fetch, retry=Retry(5), limit=Limit(concurrency=1))
    with pytest.raises(ImproperlyConfigured, match="twice with different options"):
        app.task(fetch, queue="slow")


def test_an_alias_cannot_be_another_tasks_name_or_alias():
    app = App()
    app.task(fetch, name="new", aliases="old")
    for options in ({"name": "old"}, {"aliases": ["old"]}, {"aliases": ["new"]}):
        with pytest.raises(ImproperlyConfigured, match=r"is taken by .*fetch"):
            app.task(crunch, **options)


@pytest.mark.on("sqlite")
async def test_the_outermost_callable_decides_how_a_task_runs(app):
    wrapped = {
        "sync_to_async": (sync_to_async(crunch), [1], "1 sync_to_async"),
        "async_to_sync": (async_to_sync(fetch), ["a"], "a 1"),
        "tenacity": (tenacity.retry(fetch), ["a"], "a 1"),
        "cache": (functools.cache(crunch), [1], "1 cache"),
        "partial": (functools.partial(fetch, "a"), [], "a 1"),
        "partial object": (functools.partial(Mailer("eu")), [], "eu"),
        "method": (Mailer("us").send, [], "us"),
    }
    tasks = {name: app.task(each[0], name=name) for name, each in wrapped.items()}
    async with app.worker(worker_pool="threads"):
        for name, (_, args, expected) in wrapped.items():
            assert await (await tasks[name].enqueue(*args)).result(20) == expected
    with pytest.raises(InvalidArgument, match="must be int"):
        tasks["sync_to_async"].call("1")


@pytest.mark.on("sqlite")
@pytest.mark.parametrize(
    ("function", "args"), [(disguised, ["a"]), (forgets_to_await, ["a"]), (disguised_generator, [])]
)
async def test_work_that_is_returned_unrun_fails_even_if_no_result_is_kept(app, function, args):
    task = app.task(function, ignore_result=True)
    async with app.worker(worker_pool="threads"):
        with pytest.raises(TaskFailed, match="which never ran"):
            await (await task.options(id="kept").enqueue(*args)).result(20)


@pytest.mark.on("sqlite")
async def test_a_decorator_may_supply_a_parameter(app):
    @app.task(supplied="session")
    @with_session
    async def save(session: "NotImported", order: int) -> list:  # noqa: F821
        return [session, order]

    async with app.worker():
        assert await (await save.enqueue(7)).result(20) == ["session", 7]
    with pytest.raises(InvalidArgument, match="session"):
        save.call(order=7, session="mine")
