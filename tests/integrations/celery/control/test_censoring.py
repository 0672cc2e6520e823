import json

import pytest

from aqworker.integrations.celery.control.censoring import censored
from tests.support.celery_tools import ask_one

pytestmark = [pytest.mark.libraries, pytest.mark.on("redis", also=["amqp"])]


@pytest.mark.on("redis")
async def test_no_reply_shows_a_password(app, site, echo):
    url = site.settings["broker_url"]
    celery_app = site.make_app(
        broker_url=[url, "redis://:hunter2@127.0.0.1:1/0"],
        broker_transport_options={"sentinel_kwargs": {"password": "hunter2"}},
        CACHES={"default": {"LOCATION": ["redis://me:hunter2@cache/0"]}},
        SECRETS={"stripe": "hunter2"},
        SENTRY_DSN="https://hunter2@sentry.invalid/1",
        worker_concurrency=7,
    )
    async with site.worker(app, celery_app=celery_app):
        conf = await ask_one(site, "conf")
        everything = await ask_one(site, "conf", with_defaults=True)
        report = (await ask_one(site, "report"))["ok"]
        stats = await ask_one(site, "stats")
    assert "hunter2" not in json.dumps([conf, everything, report, stats])
    assert conf["worker_concurrency"] == 7
    assert "task_serializer" in everything.keys() - conf.keys()
    assert "aqworker:" in report
    assert "kombu:" in report


def test_settings_of_any_shape_can_be_shown():
    loop = []
    loop.append(loop)
    assert "..." in json.dumps(censored(loop))
    assert censored(
        {
            1: {
                "db://a:p/w@host",
            },
            "url": "db://host?password=pw&x=1",
            "pass": None,
        }
    ) == {
        "1": ["db://a:***@host"],
        "url": "db://host?password=***&x=1",
        "pass": None,
    }
