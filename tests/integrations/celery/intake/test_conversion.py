"""What a Celery message becomes: a job with its arguments and options, or a dead letter."""

import asyncio
import base64
import json
import math
import pickle
import uuid
import zlib
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from celery.exceptions import TimeLimitExceeded

from aqworker import JobState, SoftTimeLimitExceeded, current_job
from tests.support.celery_queues import send_raw
from tests.support.pickles import Touch
from tests.support.waiting import until, until_letters, until_state

BOTH = pytest.mark.on("redis", also=["amqp"])
REDIS = pytest.mark.on("redis")


@pytest.fixture
def keep(app, ran):
    @app.task(name="keep")
    async def keep(*args, **kwargs):
        ran.append((args, kwargs))


@BOTH
async def test_values_arrive_with_their_types_in_both_protocols_and_compressed(
    app, site, keep, ran
):
    values = (datetime(2030, 1, 2, tzinfo=UTC), date(2030, 1, 2), Decimal("1.50"), uuid.uuid4())
    values += (b"text", b"\xff\x00", 2**80, math.inf, {"$": "not a tag", "nested": [None, "é"]})
    old = site.make_app(task_protocol=1)

    async with site.worker(app):
        for compression in None, "gzip", "bzip2", "lzma":
            await site.get(await site.send("keep", *values, compression=compression))
        await site.get(await site.call(old.send_task, "keep", values))
        await site.get(await site.send("keep", kwargs={"nan": math.nan}))

    assert ran[:5] == [(values, {})] * 5
    assert math.isnan(ran[5][1]["nan"])


@REDIS
async def test_plain_json_becomes_the_annotated_type_under_an_alias_too(app, site, ran):
    @app.task(name="ship", aliases=["old.ship"], hide_arguments=True)
    async def ship(order: uuid.UUID, sizes: tuple[int, ...], token: str):
        ran.append((order, sizes))

    order = uuid.uuid4()
    async with site.worker(app):
        await site.get(await site.send("old.ship", str(order), [1, 2], "hunter2"))
        await site.send("old.ship", str(order), [], "hunter2", countdown=3600)

        async def both():
            return jobs if len(jobs := await app.jobs.list()) == 2 else None

        jobs = await until(both)

    assert ran == [(order, (1, 2))]
    assert "hunter2" not in repr(jobs)


@REDIS
async def test_a_job_has_the_messages_id_attempt_lineage_and_time(app, site, ran):
    @app.task(name="look")
    async def look():
        job = current_job()
        ran.append((job.id, job.attempt, job.root_id, job.parent_id))

    site.settings["timezone"] = "Asia/Tokyo"
    naive = datetime.now(UTC).replace(tzinfo=None, microsecond=0) + timedelta(hours=1)
    async with site.worker(app):
        options = {"task_id": "a", "retries": 2, "root_id": "r", "parent_id": "p"}
        await site.get(await site.send("look", **options))
        await site.send("look", task_id="later", eta=naive)
        await until_state(later := app.job("later"), JobState.PENDING)

    assert ran == [("a", 3, "r", "p")]
    assert (await later.status()).due_at == naive.replace(tzinfo=UTC)


@BOTH
async def test_a_calls_time_limits_are_honoured_or_refused_by_name(app, site, caplog):
    site.settings["task_time_limit"] = 1800

    @app.task(name="slow")
    async def slow():
        try:
            await asyncio.Event().wait()
        except SoftTimeLimitExceeded:
            return "interrupted"

    @app.task(name="threaded", executor="thread")
    def threaded():
        return "ran"

    async with site.worker(app):
        assert await site.get(await site.send("slow", soft_time_limit=0.05)) == "interrupted"
        with pytest.raises(TimeLimitExceeded):
            await site.get(await site.send("slow", time_limit=0.05))
        with pytest.raises(Exception, match=r"time_limit.*in a thread"):
            await site.get(await site.send("threaded", time_limit=30))
        assert await site.get(await site.send("threaded", time_limit=1800)) == "ran"

    assert "Celery's time limits do not apply to threaded" in caplog.text


@BOTH
async def test_what_cannot_be_taken_is_a_dead_letter_and_fails_its_caller(make_app, site, tmp_path):
    app = make_app(max_message_size="64KiB")

    @app.task(name="echo")
    async def echo(value):
        return value

    site.settings["accept_content"] = ["json", "pickle"]
    call, trap = [[1], {}, {}], pickle.dumps([[Touch(tmp_path / "unpickled")], {}, {}])
    cases = [
        ("it is pickled", trap, {"content_type": "application/x-python-serialize"}),
        ("it is signed", b"c2lnbmVk", {"content_type": "application/data"}),
        ("application/x-msgpack", b"\x93\x90\x80\x80", {"content_type": "application/x-msgpack"}),
        ("body is malformed", b"[[1], {", {}),
        ("body is malformed", b"\xff\xfe\xfd", {}),
        ("not that of a Celery task", [1, 2, 3], {}),
        ("not that of a Celery task", [[], {}, {"chain": "x"}], {}),
        (
            "nested too deeply|nested more than",
            b"[[%b],{},{}]" % (b"[" * 30_000 + b"]" * 30_000),
            {},
        ),
        ("nested more than", b"[[%b],{},{}]" % (b"[" * 200 + b"]" * 200), {}),
        ("max_message_size", [["x" * 70_000], {}, {}], {}),
        ("max_message_size", zlib.compress(bytes(10**7)), {"compression": "application/x-gzip"}),
        ("cannot be decompressed", b"junk", {"compression": "application/x-gzip"}),
        ("compressed with 'rar'", b"junk", {"compression": "rar"}),
        ("'money' is not registered", [[{"__type__": "money", "__value__": 1}], {}, {}], {}),
        ("raised InvalidOperation", [[{"__type__": "decimal", "__value__": "x"}], {}, {}], {}),
        ("reading its headers", call, {"odd": {"__type__": "money", "__value__": 1}}),
        ("eta is not a time", call, {"eta": "tomorrow"}),
        ("eta is too far off", call, {"eta": "9999-01-01T00:00:00"}),
        ("retries", call, {"retries": -1}),
        ("timelimit", call, {"timelimit": "long"}),
        ("raised UnicodeEncodeError", b'[[], {"\\ud800": 1}, {}]', {}),
        ("group", call, {"group": [1]}),
        ("its id is not text", call, {"id": "x" * 300}),
        ("missing required field `task`", call, {"task": None}),
    ]

    async with site.worker(app):
        for why, body, headers in cases:
            with pytest.raises(Exception, match=why):
                await site.get(await send_raw(site, body, **headers))
        await send_raw(site, call, id=7)
        await send_raw(site, call, id="\0copy:x")
        assert await site.get(await site.send("echo", "next")) == "next"
        letters = await until_letters(app, len(cases) + 2)

    assert {(each.queue, each.reason) for each in letters} == {("celery.celery", "undecodable")}
    (pickled,) = [each for each in letters if "pickled" in each.failure.message]
    assert base64.b64decode(json.loads(pickled.body)["body"]) == trap
    assert not (tmp_path / "unpickled").exists()


@REDIS
async def test_bytes_that_are_no_message_are_kept_as_they_came(app, site, echo):
    junk = [b"", b"\xff\x00", b"[]", b'{"body": 1}', b'{"body": "", "properties": null}']

    def push():
        with site.app.connection_for_write() as connection:
            connection.default_channel.client.lpush("celery", *junk)

    await site.call(push)
    async with site.worker(app):
        assert await site.get(await site.send("echo", "next")) == "next"
        letters = await until_letters(app, len(junk))

    assert sorted(each.body for each in letters) == sorted(junk)


@REDIS
async def test_an_app_that_accepts_only_signed_messages_gets_no_unsigned_one_run(app, site, keep):
    async with site.worker(app, celery_app=site.make_app(accept_content=["application/data"])):
        result = await site.send("keep")
        with pytest.raises(Exception, match="accept_content"):
            await site.get(result)

    assert (await app.job(result.id).status()).state is JobState.FAILURE
