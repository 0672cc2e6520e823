"""`aqworker run --celery`."""

import signal

import pytest

from tests.support.celery_queues import depth, send_raw
from tests.support.waiting import until_letters

pytestmark = pytest.mark.libraries

HANDED = "tests.support.celery_handed"
TASKS = "from aqworker import App\napp = App('shop')\n@app.task\nasync def hello(): ...\n"


def celery_module(settings):
    return f"from celery import Celery\nproject = Celery('proj')\nproject.conf.update({settings})\n"


@pytest.mark.on("redis", also=["amqp"])
async def test_a_process_serves_the_queues_that_are_named_and_operators_find_its_letters(
    app, site, cli
):
    await site.send("cents", [], {"number": 0}, queue="reports")
    worker = await site.start_worker("-c1", "-Q", "celery, reports", "-X", "reports", app=HANDED)

    prices = [{"__type__": "money", "__value__": cents} for cents in (150, 250)]
    pid, *rest = await site.get(
        await send_raw(site, [[prices, {"number": 7}], {}, {}], task="cents")
    )
    assert (pid in worker.children(), rest) == (True, [400, 7])
    assert await depth(site, "reports") == 1
    assert "  celery  celery on " in worker.log
    assert "guest:guest" not in worker.log

    await send_raw(site, b"", content_type="application/x-python-serialize")
    await until_letters(app)
    worker.signal(signal.SIGTERM)
    assert await worker.exit_status() == 0
    assert "it is pickled" in (await cli("dead", "list")).stdout
    assert "celery.celery" in (await cli("queues")).stdout


@pytest.mark.on("redis")
@pytest.mark.timeout(300)  # for eight processes, one after another
async def test_check_finds_the_app_as_celery_does_and_says_what_is_wrong(cli, tmp_path):
    (tmp_path / "shop.py").write_text(TASKS)
    (tmp_path / "proj").mkdir()
    (tmp_path / "proj/__init__.py").touch()
    (tmp_path / "proj/celery.py").write_text(celery_module("broker_url='redis://nowhere.invalid'"))
    (tmp_path / "bare.py").write_text(celery_module(""))
    (tmp_path / "on_sqs.py").write_text(celery_module("broker_url='sqs://key:hunter2@'"))
    (tmp_path / "typo.py").write_text(celery_module("broker_url='redis://:hunter2/x@host'"))
    pickling = "broker_url='redis://nowhere.invalid', task_serializer='pickle'"
    (tmp_path / "pickling.py").write_text(celery_module(pickling))

    async def check(reference, status=2):
        return (
            await cli("-A", "shop", "run", "--check", "--celery", reference, status=status)
        ).stderr

    assert await check(" proj ", status=0) == ""
    for reference, cause in {
        "missing": "there is no such module",
        "proj.celery:app": "has no attribute 'app'",
        "shop:app": "not a Celery app",
        "bare": "has no broker",
        "on_sqs": "is 'sqs', and aqworker can take from Redis and RabbitMQ only",
        "typo": "URL is malformed",
        "pickling": "task_serializer is 'pickle'",
    }.items():
        error = await check(reference)
        assert cause in error
        assert "Traceback" not in error
        assert "hunter2" not in error
