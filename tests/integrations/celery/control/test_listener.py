"""Which of Celery's requests a worker obeys."""

import pickle

import pytest

from aqworker.integrations.celery.control import listener
from tests.support.celery_tools import PATIENCE, ask, ask_one, until_listed
from tests.support.pickles import Touch
from tests.support.waiting import until

pytestmark = [pytest.mark.libraries, pytest.mark.on("redis", also=["amqp"])]


async def test_requests_reach_the_workers_that_they_name(app, site, echo, monkeypatch):
    monkeypatch.setattr(listener, "_CHANGE_WAIT", PATIENCE)
    async with (
        site.worker(app, hostname="web@one"),
        site.worker(app, hostname="web@one") as namesake,
        site.worker(app, hostname="mail@two"),
    ):
        await until(lambda: "#" in namesake.parts.identity.label)
        second = namesake.parts.identity.label

        async def limited(**to):
            """Return the workers that obey a request."""
            await site.call(site.app.control.rate_limit, "echo", 0)
            await site.call(site.app.control.rate_limit, "echo", "5/s", **to)
            await ask(site, "disable_events", 3)  # which is obeyed after those
            replies = await ask(site, "registered", 3)
            return {node for node, tasks in replies.items() if tasks != ["echo"]}

        assert await limited() == {"web@one", second, "mail@two"}
        assert await limited(destination=["mail@two", "nobody@two"]) == {"mail@two"}
        assert await limited(destination=["web@one"]) == {"web@one", second}
        assert await limited(destination=[second]) == {second}
        assert await limited(pattern="*@two", matcher="glob") == {"mail@two"}
        assert await limited(pattern="w.b@", matcher="pcre") == {"web@one", second}

        # Each delayed task is listed once, however many workers could run it.
        sent = [await site.send("echo", n, countdown=3600) for n in range(3)]
        listed = await until_listed(site, "scheduled", 3, workers=3)
        assert sorted(each["request"]["id"] for each in listed) == sorted(each.id for each in sent)
        for node in "mail@two", second:
            replies = await ask(site, "scheduled", to={"destination": [node]})
            assert len(replies[node]) == 3


async def test_bad_requests_are_ignored_and_never_unpickled(app, site, echo, caplog, tmp_path):
    evidence = tmp_path / "unpickled"
    as_json = "application/json", "utf-8"
    bad = [
        (pickle.dumps(Touch(evidence)), "application/x-python-serialize", "binary"),
        ("{", *as_json),
        ("[" * 100_000, *as_json),
        ("[]", *as_json),
        ('{"method": 7}', *as_json),
        ('{"method": "ping", "arguments": [1]}', *as_json),
        ('{"method": "ping", "reply_to": {}}', *as_json),
        ('{"method": "ping", "pattern": "(", "matcher": "pcre"}', *as_json),
        ('{"method": "ping", "pattern": "*", "matcher": "nope"}', *as_json),
    ]
    exchange = site.app.control.mailbox.exchange

    def publish():
        with site.app.connection_for_write() as connection:
            for body, type, encoding in bad:
                connection.Producer(exchange=exchange).publish(
                    body, content_type=type, content_encoding=encoding, headers={"clock": "x"}
                )
            # It is not obeyed, since a small one can expand to any size.
            connection.Producer(exchange=exchange).publish(
                {"method": "revoke", "arguments": {"task_id": "packed"}}, compression="bzip2"
            )
            if connection.transport.driver_type == "redis":
                for envelope in "nonsense", "7", "{}":
                    connection.default_channel.client.publish("/1.celery.pidbox", envelope)

    celery_app = site.make_app(accept_content=["json", "pickle"])
    async with site.worker(app, celery_app=celery_app):
        await site.call(publish)
        assert await ask_one(site, "ping") == {"ok": "pong"}
        assert await ask_one(site, "revoked") == []
        assert "task_id" in (await ask_one(site, "revoke", task_id={"a": 1}))["error"]
        assert "key=value" in (await ask_one(site, "revoke_by_stamped_headers", headers=7))["error"]
        assert "revoked" in await ask_one(site, "hello", from_node="x", revoked=[7, "", None])
    ignored = [line for line in caplog.messages if line.startswith("ignored a Celery control")]
    assert len(ignored) >= len(bad)
    assert sum("Nothing is unpickled" in line for line in ignored) == 1
    assert not evidence.exists()


@pytest.mark.on("redis")
async def test_an_app_can_keep_its_workers_from_remote_control(app, site, echo):
    switched_off = site.make_app(worker_enable_remote_control=False)
    signed_only = site.make_app(accept_content=["application/data"], result_accept_content=["json"])
    async with (
        site.worker(app, ["a"], hostname="off@test", celery_app=switched_off) as off,
        site.worker(app, ["b"], hostname="signed@test", celery_app=signed_only) as signed,
        site.worker(app, hostname="on@test") as on,
    ):
        assert await ask(site, "shutdown") == {"on@test": {"ok": "shutting down"}}
        await on.wait()
        assert not off.stopping
        assert not signed.stopping
