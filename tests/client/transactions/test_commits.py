"""A task runs if and only if its transaction commits, in every library."""

import asyncio
import sys

import pytest
from django.core.handlers.base import BaseHandler
from django.db import connection, transaction

from aqworker import EnqueueFailed, InvalidArgument
from tests.support import processes
from tests.support.commits import Scenarios
from tests.support.libraries import ASYNC, ON_POSTGRES

pytestmark = pytest.mark.on("postgres", "redis")


@pytest.fixture
def scenarios(database, app):
    return Scenarios(app)


async def play_and_run(scenarios, connect):
    async with connect as connected:
        await scenarios.play(connected)
    async with scenarios.app.worker():
        await scenarios.check_results()


@pytest.mark.on("postgres", also=["redis"])
@pytest.mark.parametrize("library", ON_POSTGRES)
async def test_only_what_commits_runs(scenarios, database, library):
    await play_and_run(scenarios, ON_POSTGRES[library](database))


@pytest.mark.on("postgres")
@pytest.mark.parametrize("library", ["asyncpg", "psycopg", "Django"])
async def test_only_what_commits_runs_behind_pgbouncer(make_app, pgbouncer, library):
    scenarios = Scenarios(make_app(broker_url=pgbouncer.url))
    await play_and_run(scenarios, ON_POSTGRES[library](pgbouncer.url))


@pytest.mark.on("postgres")
@pytest.mark.parametrize("library", ON_POSTGRES)
async def test_another_database_is_refused_and_its_transaction_goes_on(
    scenarios, database, library
):
    other = f"{database.rpartition('/')[0]}/template1"
    async with ON_POSTGRES[library](other) as connected, connected.block():
        with pytest.raises(InvalidArgument, match="template1"):
            await connected.enqueue(scenarios.note.call("astray"))
        await connected.execute("SELECT 1")


@pytest.mark.on("postgres")
@pytest.mark.parametrize("library", ASYNC)
async def test_gathered_enqueues_share_the_transaction_and_see_each_other(
    scenarios, database, library
):
    call = scenarios.note.call("gathered")
    async with ON_POSTGRES[library](database) as connected, connected.block():
        jobs = await asyncio.gather(*(connected.enqueue(call, unique=key) for key in "abab"))
    assert jobs[0].id == jobs[2].id != jobs[1].id == jobs[3].id
    assert {(await job.status()).state for job in jobs} == {"PENDING"}


@pytest.mark.on("postgres")
@pytest.mark.parametrize("library", ["asyncpg", "async psycopg"])
async def test_an_enqueue_that_a_rollback_overtakes_does_not_commit_alone(
    scenarios, database, library
):
    async with ON_POSTGRES[library](database) as connected:
        async with connected.rolled_back():
            late = asyncio.create_task(connected.enqueue(scenarios.note.call("late"), id="late"))
            await asyncio.sleep(0)
        with pytest.raises(EnqueueFailed, match="the transaction ended"):
            await late
    assert (await scenarios.app.job("late").status()).state == "UNKNOWN"


async def test_djangos_atomic_requests_set_rollback_and_autocommit(scenarios, database):
    sender, jobs = scenarios.note.options(transaction=connection), {}

    def view(ending):
        jobs[ending] = sender.enqueue_sync(ending)
        transaction.set_rollback(ending == "set_rollback")
        if ending == "raises":
            raise LookupError

    def serve():
        connection.settings_dict["ATOMIC_REQUESTS"] = True
        atomic_view = BaseHandler().make_view_atomic(view)
        atomic_view("returns"), atomic_view("set_rollback")
        with pytest.raises(LookupError):
            atomic_view("raises")
        jobs["autocommit"] = sender.enqueue_sync("autocommit")

    async with ON_POSTGRES["Django"](database) as connected:
        await connected.in_thread(serve)
    known = [label for label, job in jobs.items() if (await job.status()).state != "UNKNOWN"]
    assert known == ["returns", "autocommit"]


GREENLETS = """
from gevent import monkey; monkey.patch_all()
import sys, django, gevent, psycopg
from django.conf import settings
from django.db import connection, transaction
from aqworker import App

place = psycopg.conninfo.conninfo_to_dict(sys.argv[1])
settings.configure(DATABASES={"default": {
    "ENGINE": "django.db.backends.postgresql", "NAME": place.pop("dbname"), "OPTIONS": place,
}})
django.setup()

@App("site").task(name="note")
def note() -> None: ...

sender = note.options(transaction=connection)

def request(number):
    with transaction.atomic():
        job = sender.enqueue_sync()
        transaction.set_rollback(bool(number % 2))
    return job.status_sync().state

requests = [gevent.spawn(request, number) for number in range(6)]
assert [each.get() for each in requests] == ["PENDING", "UNKNOWN"] * 3
"""


@pytest.mark.libraries
@pytest.mark.on("postgres")
async def test_under_gevent_each_greenlet_sends_in_its_own_transaction(database, conf, tmp_path):
    command = (sys.executable, "-c", GREENLETS, database)
    done = await processes.run(*command, cwd=tmp_path, env=processes.environment(**conf))
    assert done.returncode == 0, done.stderr
