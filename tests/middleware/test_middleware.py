import asyncio
import contextlib

import pytest

from aqworker import (
    App,
    EnqueueFailed,
    ImproperlyConfigured,
    Middleware,
    Retry,
    RetryLater,
    TaskFailed,
    current_job,
)
from tests.support.marks import ANY_BROKER
from tests.support.waiting import lines, until, until_letters, until_stats

pytestmark = pytest.mark.on("sqlite")


def add(app, **hooks):
    app.add_middleware(type("Own", (Middleware,), hooks)())


@ANY_BROKER
async def test_a_request_id_reaches_each_kind_of_task_and_errors_are_reported(equipped, log):
    async with equipped.app.worker(worker_concurrency=1):
        equipped.request.set("r-17")
        for task in (equipped.on_loop, equipped.in_thread, equipped.in_pool):
            assert (await (await task.enqueue()).result(20))[0] == "r-17"
        for task in (equipped.on_loop, equipped.in_pool):
            with pytest.raises(TaskFailed):
                await (await task.enqueue(fail=True)).result(20)
            assert any(f"reported {task.name} 1" in line for line in lines(log))


async def test_it_sees_the_arguments_and_the_result_of_each_kind_of_task(equipped, log):
    async with equipped.app.worker(worker_concurrency=1):
        for place, is_last in [("on_loop", True), ("in_thread", True), ("in_pool", False)]:
            job = await equipped.app.send(f"audited_{place}", ["1.5"], {"count": 2})
            await job.result(20)
            seen = f"audited_{place} (Decimal('1.5'),) {{'count': 2}} Decimal('3.0') {is_last}"
            assert lines(log)[-1].endswith(seen)


async def test_it_sees_the_arguments_of_what_is_enqueued_even_by_name(app, double):
    seen = []

    def hook(self, enqueueing):
        seen.extend((job.task, job.args, dict(job.kwargs)) for job in enqueueing.jobs)
        yield

    add(app, around_enqueue=hook)
    await app.enqueue_many([double.call(1), double.call(x=2)])
    await app.send("elsewhere", [b"3"])
    assert seen == [
        (double.name, (1,), {}),
        (double.name, (), {"x": 2}),
        ("elsewhere", (b"3",), {}),
    ]


async def test_it_gets_the_result_of_a_task_that_keeps_none_and_the_tasks_own_objects(app):
    seen = []

    def hook(self, job):
        (rows,) = job.args
        seen.append((yield) is rows)

    @app.task(ignore_result=True)
    async def same(rows: list[int]):
        return rows

    add(app, around_run=hook)
    await same.enqueue([1])
    async with app.worker():
        assert await until(lambda: seen) == [True]


async def test_its_own_failure_is_logged_without_hidden_arguments(app, caplog):
    def hook(self, job):
        yield
        raise KeyError(job.args[0])

    @app.task(hide_arguments=True)
    async def login(password: str) -> None: ...

    add(app, around_run=hook)
    async with app.worker():
        await (await login.enqueue("hunter" + "22")).result(20)
    assert "KeyError" in caplog.text
    assert "hunter22" not in caplog.text


async def test_a_stop_iteration_passes_through_it_as_the_tasks_own_error(app, caplog):
    @app.task(executor="thread")
    def exhausted():
        next(iter(()))

    add(app)
    async with app.worker():
        with pytest.raises(TaskFailed, match="with StopIteration"):
            await (await exhausted.enqueue()).result(20)
    assert "the middleware" not in caplog.text


async def test_the_first_added_is_outermost_even_if_added_after_first_use(app, double):
    diary = []
    await double.options(countdown=60).enqueue(0)
    for name in "ab":

        def hook(self, subject, name=name):
            diary.append(name)
            yield
            diary.append(name.upper())

        add(app, around_enqueue=hook, around_run=hook)
    job = await double.enqueue(1)
    async with app.worker():
        await job.result(20)
    assert "".join(diary) == "abBA" * 2


def fails_first(self, subject):
    raise OSError("broken")
    yield


def never_yields(self, subject):
    yield from ()


def adds_a_number(self, enqueueing):
    enqueueing.headers["user"] = 7
    yield


@pytest.mark.parametrize("hook", [fails_first, never_yields, adds_a_number])
async def test_a_failure_before_an_enqueue_is_raised_and_nothing_is_sent(app, double, hook):
    add(app, around_enqueue=hook)
    with pytest.raises(EnqueueFailed, match=r"middleware Own failed .* Nothing was enqueued"):
        await double.enqueue(1)
    await until_stats(app, ready=0)


@pytest.mark.parametrize("hook", [fails_first, never_yields])
async def test_a_failure_before_a_run_makes_a_dead_letter(app, double, hook):
    add(app, around_run=hook)
    async with app.worker():
        job = await double.enqueue(1)
        assert [letter.id for letter in await until_letters(app)] == [job.id]


def fails_last(self, subject):
    try:
        yield
    finally:
        raise KeyError("broken")


def swallows(self, subject):
    with contextlib.suppress(Exception):
        yield


def yields_twice(self, subject):
    yield
    yield


@pytest.mark.parametrize("hook", [fails_last, swallows, yields_twice])
@pytest.mark.parametrize("executor", [None, "thread"])
async def test_nothing_after_the_yield_changes_what_has_happened(app, hook, executor):
    add(app, around_run=hook, around_enqueue=hook)

    def second_time() -> int:
        if current_job().attempt == 1:
            raise OSError("not yet")
        return current_job().attempt

    async def on_loop() -> int:
        return second_time()

    retry = Retry(on=OSError, backoff=0)
    task = app.task(second_time if executor else on_loop, retry=retry, executor=executor)
    async with app.worker():
        assert await (await task.enqueue()).result(20) == 2


@pytest.mark.on("redis", also=["postgres"])
async def test_it_cannot_hide_a_failed_enqueue(proxy, app, double):
    add(app, around_enqueue=swallows)
    proxy.go_down()
    with pytest.raises(EnqueueFailed):
        await double.enqueue(1)


async def test_it_can_turn_an_error_into_a_retry(app):
    def patient(self, job):
        try:
            yield
        except BlockingIOError:
            raise RetryLater(0) from None

    @app.task
    async def busy() -> int:
        if current_job().attempt < 3:
            raise BlockingIOError
        return 3

    add(app, around_run=patient)
    async with app.worker():
        assert await (await busy.enqueue()).result(20) == 3


async def test_it_sees_time_limits_and_data_that_does_not_fit(app):
    seen = []

    def report(self, job):
        try:
            yield
        except Exception as error:
            seen.append(str(error))

    @app.task(retry=Retry(on=ValueError))
    async def unsendable() -> object:
        return object()

    @app.task(time_limit=0.05, retry=Retry(on=ValueError))
    async def endless() -> None:
        await asyncio.Event().wait()

    add(app, around_run=report)
    async with app.worker():
        for count, task in enumerate((unsendable, endless), start=1):
            await task.enqueue()
            letters = await until_letters(app, count)
    assert [each.failure.type for each in letters] == ["InvalidArgument", "TimeLimitExceeded"]
    assert ("cannot be sent" in seen[0], "time limit" in seen[1], len(seen)) == (True, True, 2)


async def test_a_schedule_outlives_a_failing_middleware(app):
    tries, runs = [], []

    def flaky(self, enqueueing):
        tries.append(1)
        assert len(tries) > 2
        yield

    @app.task
    async def tick() -> None:
        runs.append(1)

    add(app, around_enqueue=flaky)
    app.schedule("often", tick.call(), every=0.1)
    async with app.worker(), app.scheduler():
        await until(lambda: runs)


async def test_a_pool_that_would_run_without_it_does_not_start(equipped, monkeypatch):
    stack = equipped.app.middleware
    monkeypatch.setattr(stack, "added", list(stack.added))
    add(equipped.app)
    with pytest.raises(ImproperlyConfigured, match="lacks the middleware Own"):
        async with equipped.app.worker(worker_concurrency=1):
            pass


def test_a_hook_that_could_not_work_is_refused_at_once():
    async def hook(self, job):
        yield

    with pytest.raises(ImproperlyConfigured, match="plain def that yields once"):
        add(App(), around_run=hook)
    with pytest.raises(ImproperlyConfigured, match="takes an instance"):
        App().add_middleware(Middleware)
