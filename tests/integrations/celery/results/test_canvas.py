"""Canvases whose steps all run on our worker. test_shared_canvas.py shares them with Celery's."""

import pickle
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from celery import chord, group
from celery.canvas import chunks, xmap, xstarmap
from celery.exceptions import ChordError, NotRegistered

from aqworker import TaskFailed
from tests.support.celery_canvas import outcome, start
from tests.support.celery_sample import OutOfStock
from tests.support.celery_tools import meta
from tests.support.pickles import Touch
from tests.support.waiting import until

pytestmark = pytest.mark.on("redis")

PAST = datetime(2020, 1, 1, tzinfo=UTC)


@dataclass
class Item:
    name: str


@pytest.fixture
def s(site):
    site.settings["result_chord_retry_interval"] = 0.05
    return site.s


@pytest.fixture(params=["redis", "database"])
def joining_backend(request, site, tmp_path):
    """Redis joins a chord by itself, and a database needs the task `celery.chord_unlock`."""
    if request.param == "database":
        site.settings["result_backend"] = f"db+sqlite:///{tmp_path}/results.db"


async def test_steps_get_their_ids_arguments_and_lineage(site, sums, s, ran):
    async with site.worker(sums):
        first = s("add", 1, 2).set(task_id="first")
        first.link(s("note"))
        fresh = s("add", 10, 10).set(immutable=True, task_id="second")
        result = await start(site, first | fresh | s("add", 1))
        assert await site.get(result) == 21
        await until(lambda: ran == [3])
    stored = await meta(site, "first")
    assert [id for (id, _), _ in stored["children"]][1:] == ["second"]
    assert (await meta(site, result.id))["parent_id"] == "second"


@pytest.mark.on("redis", also=["amqp"])
@pytest.mark.usefixtures("joining_backend")
async def test_groups_and_chords_nest(site, sums, s):
    def pair(*args):
        return group(s("add", *args, 1), s("add", *args, 2))

    async with site.worker(sums):
        in_chain = await start(site, s("echo", 10) | pair() | s("total") | pair())
        members = [s("add", 1, 1) | s("add", 1), chord(pair(5), s("total")), s("echo", 0)]
        in_chord = await start(site, chord(members, s("echo")))
        of_groups = await start(site, chord([s("echo", 1) | pair(), s("echo", 9)], s("echo")))
        assert await site.get(in_chain) == [24, 25]
        assert await site.get(in_chord) == [3, 13, 0]
        assert await site.get(of_groups) == [[2, 3], 9]


@pytest.mark.usefixtures("joining_backend")
async def test_a_member_that_fails_or_expires_fails_the_body(site, sums, s, ran):
    members = {
        "OutOfStock": s("fail", "nails"),
        "expired": s("echo", 1).set(expires=PAST),
        "screws": s("fail", "screws") | s("echo") | s("echo"),
    }
    async with site.worker(sums):
        bodies = {
            said: await start(site, chord([s("echo", 1), member], s("total").on_error(s("note"))))
            for said, member in members.items()
        }
        for said, body in bodies.items():
            state, error = await outcome(site, body)
            assert (state, type(error)) == ("FAILURE", ChordError)
            assert said in str(error)
        await until(lambda: len(ran) >= 3)
    assert sorted(ran) == sorted(body.id for body in bodies.values())


@pytest.mark.parametrize(("state", "options"), [("FAILURE", {}), ("REVOKED", {"expires": PAST})])
async def test_every_later_step_ends_as_the_one_that_stopped_the_chain(
    site, sums, s, state, options
):
    ids = ["next", "member", "body", "last-1", "last-2"]
    step, member, body, *last = (s("note").set(task_id=id) for id in ids)
    first = s("fail", "nails").set(**options)
    async with site.worker(sums):
        await start(site, first | step | chord([member, s("note")], body) | group(last))
        ends = [await outcome(site, id) for id in ids]
    error = "OutOfStock('nails')" if state == "FAILURE" else "TaskRevokedError('expired')"
    assert [(each, repr(why)) for each, why in ends] == [(state, error)] * 5


async def test_errbacks_of_both_styles_run_wherever_they_are_declared(site, sums, s, ran):
    told = {}
    ours = site.make_app()

    @ours.task(name="broken", shared=False)
    def broken(request, error, traceback):
        raise ConnectionError("its own trouble")

    @ours.task(name="unported", shared=False)
    def unported(request, error, traceback):
        told["unported"] = request.id, request.args, error, traceback

    @sums.task(name="ported")
    async def ported(request: dict, error: TaskFailed, traceback: str | None, label: str):
        told[label] = request, error, traceback

    failing = s("fail", "nails").set(task_id="bad")
    for errback in s("broken"), s("unported"), s("ported", "task"), s("note"):
        failing.link_error(errback)
    failing.link_error(s("note", "immutable").set(immutable=True))
    async with site.worker(sums, celery_app=ours):
        await start(site, failing)
        body = await start(site, chord([s("fail")], s("total").on_error(s("ported", "chord"))))
        await until(lambda: len(told) == 3 and len(ran) == 2)
    assert sorted(ran) == ["bad", "immutable"]
    id, args, error, traceback = told["unported"]
    assert (id, args, type(error), error.args) == ("bad", ["nails"], OutOfStock, ("nails",))
    assert "raise OutOfStock" in traceback
    request, error, same_traceback = told["task"]
    assert (request["id"], request["task"], request["args"]) == ("bad", "fail", ["nails"])
    assert (error.type, error.message, same_traceback) == ("OutOfStock", "nails", traceback)
    request, error, _ = told["chord"]
    assert (request["id"], error.type) == (body.id, "ChordError")


async def test_a_next_step_that_cannot_be_sent_fails_the_chain(site, sums, s):
    ours = site.make_app(task_create_missing_queues=False)
    async with site.worker(sums, celery_app=ours):
        result = await start(site, s("echo", 1) | s("echo").set(queue="nowhere"))
        state, error = await outcome(site, result)
    assert state == "FAILURE"
    assert "nowhere" in str(error)


async def test_a_malformed_canvas_ends_its_task_and_stops_no_worker(site, sums):
    loose = {"task": "echo", "options": 5}
    parts = [{"chain": [5]}, {"chain": ["text"]}, {"chain": [loose]}, {"link": {"no": "task"}}]
    parts += [{"chord": {"no": "task"}, "group_id": "g"}, {"link_error": [7]}]
    async with site.worker(sums):
        for part in parts:
            assert (await outcome(site, await site.send("fail", **part)))[0] == "FAILURE"
            state, _ = await outcome(site, await site.send("echo", 1, **part))
            assert state in ("SUCCESS", "FAILURE")
        assert await site.get(await site.send("add", 1, 2)) == 3


@pytest.mark.on("redis", also=["amqp"])
async def test_celerys_built_in_tasks_run_our_tasks(site, sums, s):
    @sums.task(name="shout", executor="thread", ignore_result=True)
    def shout(item: Item) -> Item:
        return Item(item.name.upper())

    async def result_of(work):
        return await site.get(await start(site, work))

    async with site.worker(sums, worker_concurrency=1):
        items = [{"name": "a"}, {"name": "b"}]
        assert await result_of(xmap(s("shout"), items, app=site.app)) == [
            {"name": "A"},
            {"name": "B"},
        ]
        pairs = [(Decimal(n), n) for n in range(3)]
        assert await result_of(xstarmap(s("add"), pairs, app=site.app)) == [0, 2, 4]
        assert await result_of(chunks(s("add"), pairs, 2, app=site.app)) == [[0, 2], [4]]
        assert await result_of(s("celery.chunks", s("add"), pairs, 2)) == [[0, 2], [4]]
        assert await result_of(s("celery.accumulate", 4, 5, index=1)) == 5
        with pytest.raises(OutOfStock, match=r"^nails$"):
            await result_of(xmap(s("fail"), ["nails", "screws"], app=site.app))
        with pytest.raises(NotRegistered, match="nobody"):
            await result_of(xmap(s("nobody"), [1], app=site.app))


async def test_a_reload_leaves_the_built_in_tasks_alone(site, app, s, monkeypatch):
    reloaded = []
    monkeypatch.setattr("importlib.reload", reloaded.append)
    async with site.worker(app, worker_pool_restarts=True) as worker:
        await worker.parts.loader.reload(None, again=True)
        assert await site.get(await site.send("celery.accumulate", 4)) == [4]
    assert reloaded == []


async def test_a_database_is_cleaned_and_its_pickled_rows_run_no_code(site, sums, s, tmp_path):
    site.settings["result_backend"] = f"db+sqlite:///{tmp_path}/results.db"
    rows = {"data": Decimal(4), "code": Touch(tmp_path / "touched"), "stale": 1}

    def execute(statement, *values):
        with closing(sqlite3.connect(tmp_path / "results.db", timeout=20)) as db, db:
            return db.execute(statement, values).fetchall()

    async def joined(id):
        body = s("total").set(task_id=f"after-{id}")
        await site.send(
            "celery.chord_unlock", "group", body, kwargs={"result": [[[id, None], None]]}
        )
        return await outcome(site, body.id)

    async with site.worker(sums):
        await site.get(await site.send("echo", 1))
        for id, value in rows.items():
            insert = "INSERT INTO celery_taskmeta (task_id, status, result, date_done)"
            done = "2020-01-01 00:00:00" if id == "stale" else "2999-01-01 00:00:00"
            execute(f"{insert} VALUES (?, 'SUCCESS', ?, ?)", id, pickle.dumps(value), done)
        assert await joined("data") == ("SUCCESS", Decimal(4))
        state, error = await joined("code")
        assert state == "FAILURE"
        assert "only plain data is read" in str(error)
        await site.get(await site.send("celery.backend_cleanup"))
    assert not (tmp_path / "touched").exists()
    assert execute("SELECT 1 FROM celery_taskmeta WHERE task_id = 'stale'") == []
