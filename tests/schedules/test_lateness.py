"""An `app.schedule` that no scheduler would see is refused."""

import httpx
import pytest

from aqworker import App, ImproperlyConfigured, TaskFailed
from tests.support.waiting import result_of, until

pytestmark = pytest.mark.on("sqlite")


def never_fires(when):
    return rf"'late' would never fire.*{when}.*app\.schedules\.save"


async def test_it_raises_while_a_scheduler_runs_and_not_before_one_starts(app, note, ran):
    scheduler = app.scheduler()
    app.schedule("early", note.call("early"), every=0.1)
    async with app.worker(), scheduler:
        with pytest.raises(ImproperlyConfigured, match=never_fires("after the scheduler had")):
            app.schedule("late", note.call("late"), every=0.1)
        await until(lambda: ran)
    assert list(app.schedules) == ["early"]


@pytest.mark.parametrize("in_thread", [False, True])
async def test_it_raises_in_a_task(app, echo, in_thread):
    def plain():
        app.schedule("late", echo.call(1), every=1)

    async def coroutine():
        plain()

    task = app.task(plain, executor="thread") if in_thread else app.task(coroutine)
    with pytest.raises(TaskFailed, match=never_fires("in the task")):
        await result_of(app, task)


async def test_it_raises_in_a_web_request(app, echo):
    def wsgi(environ, start_response):
        app.schedule("late", echo.call(1), every=1)

    async def asgi(scope, receive, send):
        app.schedule("late", echo.call(1), every=1)

    with pytest.raises(ImproperlyConfigured, match=never_fires("in a web request")):
        httpx.Client(transport=httpx.WSGITransport(wsgi)).get("http://localhost/")
    with pytest.raises(ImproperlyConfigured, match=never_fires("in a web request")):
        await httpx.AsyncClient(transport=httpx.ASGITransport(asgi)).get("http://localhost/")
    await asgi({"type": "lifespan"}, None, None)  # which may go on to start a scheduler
    assert list(app.schedules) == ["late"]


def test_a_factory_may_declare_even_if_a_request_calls_it():
    def wsgi(environ, start_response):
        app = App()
        app.schedule("nightly", app.task(print).call(), cron="@daily")
        return app

    assert list(wsgi({}, None).schedules) == ["nightly"]


async def test_it_warns_if_the_app_is_in_use_and_may_yet_start_a_scheduler(app, echo, caplog):
    app.schedule("early", echo.call(1), every=1)
    assert not caplog.text
    await echo.enqueue(1)
    app.schedule("late", echo.call(1), every=1)
    assert "'late' was declared while the app was in use" in caplog.text
    assert "app.schedules.save" in caplog.text
