import asyncio
import os
import secrets

import pytest

from tests.support.celery_site import CelerySite

# Celery prefers these to an app's settings, and they could name a developer's real servers.
for variable in [name for name in os.environ if name.startswith("CELERY_")]:
    del os.environ[variable]


@pytest.fixture
def celery_broker(kind, request, redis_server):
    """The URL of an empty broker for Celery: RabbitMQ if that is ours too, and otherwise Redis."""
    if not kind.startswith("amqp"):
        yield redis_server.url.removesuffix("/0") + "/1"
        return
    rabbit, name = request.getfixturevalue("rabbit_server"), secrets.token_hex(6)
    vhost, everything = f'<<"{name}">>', '<<".*">>'
    rabbit.evaluate(
        f'ok = rabbit_vhost:add({vhost}, <<"test">>), '
        f'ok = rabbit_auth_backend_internal:set_permissions(<<"guest">>, {vhost}, '
        f'{everything}, {everything}, {everything}, <<"test">>).\n'
    )
    yield rabbit.url.removesuffix("/") + name
    rabbit.evaluate(f'rabbit_vhost:delete({vhost}, <<"test">>).\n')


@pytest.fixture
def site(conf, celery_broker, redis_server, tmp_path):
    """A Celery deployment beside this test's own, with its results in Redis."""
    results = redis_server.url.removesuffix("/0") + "/2"
    site = CelerySite(tmp_path, conf, broker_url=celery_broker, result_backend=results)
    yield site
    site.close()
    for database in (1, 2):
        with redis_server.client() as client:
            client.pipeline(transaction=False).select(database).flushdb().execute()


@pytest.fixture
def opened():
    return asyncio.Event()


@pytest.fixture
def hold(app, ran, opened):
    """A task that notes its argument in `ran`, and waits until `opened` is set."""

    @app.task(name="hold")
    async def hold(value):
        ran.append(value)
        await opened.wait()
        return value

    return hold
