"""What the contract for keyed jobs cannot see of the SQLite file."""

import asyncio
import contextlib
import gzip
import sqlite3
from pathlib import Path

import pytest

from aqworker.config.urls import parse_url
from aqworker.drivers.broker import Lane
from aqworker.drivers.scans import ScanRequest
from aqworker.drivers.sqlite.connection.merge import merge
from aqworker.drivers.waitlists import Change, LimitTerms
from tests.drivers.test_waitlists_contract import (
    ONE_AT_A_TIME,
    QUEUE,
    SLOW,
    Process,
    debounced,
    waiter,
)
from tests.support.processes import ROOT
from tests.support.waiting import until

pytestmark = pytest.mark.on("sqlite")


@pytest.fixture
def path(conf):
    return Path(conf["broker_url"].removeprefix("sqlite:///"))


@pytest.fixture
def start(make_backend):
    async def start(**settings):
        process = Process(make_backend(**settings))
        await process.lists.take_lease(lambda: None)
        return process

    return start


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


async def test_a_released_file_takes_keyed_jobs_from_processes_that_open_it_together(path, start):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.decompress((ROOT / "tests/formats/v1/queue.db.gz").read_bytes()))
    messages = execute(path, "SELECT id, body FROM messages")
    processes = await asyncio.gather(*(start() for _ in range(4)))
    await asyncio.gather(*(each.put(str(n)) for n, each in enumerate(processes)))
    assert sorted(await processes[0].jobs()) == [*"0123"]
    assert execute(path, "SELECT id, body FROM messages") == messages


async def test_no_operation_takes_more_steps_beside_more_jobs_and_keys(start):
    one = await start()
    sqlite, terms = one.backend.store._sqlite, {"task": LimitTerms("limit", 9, 1e-6)}

    def backlog(numbers):
        for n in map(str, numbers):
            yield waiter(f"ready{n}", fair_key=n, priority=-1)
            yield waiter(f"behind{n}", sequence="long", delay=600)
            yield waiter(f"delayed{n}", sequence=n, delay=600)
            yield waiter(f"line{n}", limit_key=n, lane=Lane(QUEUE, "pool"))

    async def steps():
        counted = []
        await sqlite.read(lambda db: db.set_progress_handler(lambda: counted.append(1), 1))
        await one.put("a", "b", sequence="s")
        await one.put(debounced("c"), debounced("d"), waiter("e", sequence="long"))
        await one.put("f", lane=Lane("small", "pool"))
        for job, change in [("a", Change.RELEASE), ("a", Change.END), ("b", Change.END)]:
            assert await one.jobs(1, terms) == [job]
            await one.settle(change, job, began=False)
        await one.lists.hurry(["c"])
        await one.settle(Change.END, *await one.jobs(1, terms))
        await one.settle(Change.END, *await one.jobs(1, terms, track="pool"))
        await asyncio.gather(one.count(), one.lists.queues(), one.lists.held())
        await asyncio.gather(
            one.lists._read(QUEUE, ScanRequest(False, 0, 0, 2, 999)), one.purge("small")
        )
        await sqlite.read(lambda db: db.set_progress_handler(None, 1))
        return len(counted)

    await one.put(*backlog(range(10)))
    few = await steps()
    await one.put(*backlog(range(10, 1000)))
    assert await steps() < few + 990  # less than one step for each further key


@pytest.mark.parametrize(
    ("change", "is_free"),
    [
        ("wall = wall - 1000", False),
        ("wall = wall + 1000", False),
        ("monotonic = monotonic + 1e9", False),
        ("monotonic = monotonic + 1e9, wall = wall - 1000", True),
    ],
    ids=["time set on", "time set back", "quick restart", "long restart"],
)
async def test_a_rate_counts_the_time_that_has_really_passed(path, start, change, is_free):
    one = await start()
    await one.put("a", "b")
    assert await one.jobs(9, SLOW) == ["a"]
    execute(path, f"UPDATE steady_clock SET {change}")
    wait = await one.lists.book_start("limit", "", 1e-9)
    assert wait == (0 if is_free else pytest.approx(90, abs=10))
    assert len(await one.take(9, SLOW)) == is_free


async def test_a_pace_that_has_run_out_is_deleted(path, start):
    one = await start()
    await one.lists.hold_back("limit", "over", 10)
    await one.lists.hold_back("limit", "running", 1000)
    execute(path, "UPDATE steady_clock SET reading = reading + 100")
    await start()
    assert execute(path, "SELECT gate LIKE '%:running' FROM keyed_paces") == [(1,)]


async def test_asking_in_vain_writes_nothing(start):
    one = await start()
    await one.put("later", delay=60)
    await one.put("pool", lane=Lane(QUEUE, "pool"))
    before = await one.backend.store._sqlite.read(lambda db: db.total_changes)
    assert (await one.jobs(), await one.jobs(0, track="pool")) == ([], [])
    assert await one.backend.store._sqlite.read(lambda db: db.total_changes) == before


async def test_a_merged_file_brings_its_keyed_jobs_in_their_order(path, start, tmp_path):
    one, stray = await start(), await start(broker_url=f"sqlite:///{tmp_path}/stray.db")
    await one.put("own")
    await stray.put("a", "b", "c", sequence="s")
    assert await stray.jobs(1, ONE_AT_A_TIME) == ["a"]
    await stray.backend.close()
    merge(tmp_path / "stray.db", parse_url(f"sqlite:///{path}"), 5)
    for job in ["a", "own", "b", "c"]:
        assert await until(lambda: one.jobs(1, ONE_AT_A_TIME)) == [job]
        await one.settle(Change.END, job)
    assert await one.lists.queues() == set()
