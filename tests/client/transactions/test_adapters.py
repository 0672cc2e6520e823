"""What `options(transaction=...)` takes, and where its statements run."""

import asyncio
import contextlib
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import psycopg
import psycopg2.extras
import pytest
from django import db
from django.db import transaction
from psycopg.rows import dict_row
from sqlalchemy import Update, text
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    mapped_column,
    scoped_session,
    sessionmaker,
)

from aqworker import EnqueueFailed, InvalidArgument
from aqworker.client.portal import Portal
from aqworker.client.transactions import adapt
from tests.support import processes
from tests.support.libraries import ASYNC, ON_POSTGRES, ON_SQLITE, django_on, engine_for

ECHO = "CAST($1 AS text)"
SETTING = "current_setting($1)"
AWKWARD = """{"a": "it's 100% :odd? \\\\ $1 %s"}"""


class Base(DeclarativeBase): ...


class Order(Base):
    __tablename__ = "no_such_table"
    id: Mapped[int] = mapped_column(primary_key=True)


@pytest.fixture
def url(postgres_server):
    return postgres_server.url


async def send(adapted, *query):
    async with adapted.turn() as held:
        return await held.select(*query)


@pytest.fixture
def select():
    """Run a statement as a `_sync` method does."""
    with contextlib.closing(Portal()) as portal:
        yield lambda adapted, *query: portal.call(lambda: send(adapted, *query))


async def select_on(connected, select, *query):
    if hasattr(connected, "in_thread"):
        return await connected.in_thread(select, adapt(connected.handle), *query)
    return await adapt(connected.handle).select(*query)


@pytest.mark.parametrize("library", ON_POSTGRES)
async def test_a_statement_runs_in_the_transaction_and_text_stays_text(url, select, library):
    async with ON_POSTGRES[library](url) as connected, connected.block():
        assert await select_on(connected, select, ECHO, AWKWARD) == AWKWARD
        await connected.execute("SET LOCAL application_name = 'inside'")
        assert await select_on(connected, select, SETTING, "application_name") == "inside"


@pytest.mark.parametrize("library", ON_SQLITE)
async def test_another_kind_of_database_is_refused_by_name(tmp_path, select, library):
    async with ON_SQLITE[library](f"sqlite:///{tmp_path}/shop.db") as connected:
        adapt(connected.handle)
        with pytest.raises(InvalidArgument, match="leads to sqlite, and only PostgreSQL"):
            await select_on(connected, select, ECHO, "")


@pytest.mark.parametrize("library", ASYNC)
async def test_an_async_connection_takes_turns_and_refuses_a_sync_method(url, select, library):
    async with ON_POSTGRES[library](url) as connected, connected.block():
        sends = [send(adapt(connected.handle), ECHO, letter) for letter in "abc"]
        assert await asyncio.gather(*sends) == ["a", "b", "c"]
        with pytest.raises(InvalidArgument, match="Await the method without _sync"):
            select(adapt(connected.handle), ECHO, "")


@pytest.mark.parametrize("library", ASYNC)
async def test_a_send_does_not_outlive_its_transaction(url, library):
    async with ON_POSTGRES[library](url) as connected:
        async with contextlib.AsyncExitStack() as turn:
            async with connected.rolled_back():
                late = await turn.enter_async_context(adapt(connected.handle).turn())
            with pytest.raises(EnqueueFailed, match="the transaction ended"):
                await late.select(ECHO, "")
        assert await send(adapt(connected.handle), ECHO, "next") == "next"


@pytest.mark.parametrize(
    ("connect", "private"),
    [(asyncpg.connect, "_top_xact"), (psycopg.AsyncConnection.connect, "_num_transactions")],
)
async def test_a_library_may_rename_its_private_attributes(url, connect, private, monkeypatch):
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((connection := await connect(url)).close)
        await stack.enter_async_context(connection.transaction())
        stack.enter_context(monkeypatch.context()).delattr(connection, private)
        assert await send(adapt(connection), ECHO, "a") == "a"


@pytest.mark.parametrize(
    "options",
    [
        {"row_factory": dict_row, "cursor_factory": psycopg.RawCursor},
        {"cursor_factory": psycopg.ClientCursor, "client_encoding": "SQL_ASCII"},
        {"autocommit": True, "prepare_threshold": 0},
    ],
)
async def test_psycopgs_options_change_nothing_and_async_code_may_use_it(url, options):
    with psycopg.connect(url, **options) as connection:
        assert await adapt(connection).select(ECHO, "a") == "a"
        with connection.pipeline():
            assert await adapt(connection).select(ECHO, "b") == "b"
        prepared = "(SELECT CAST(count(*) AS text) FROM pg_prepared_statements WHERE name > $1)"
        assert await adapt(connection).select(prepared, "") == "0"


async def test_psycopg2s_row_factory_changes_nothing(url):
    factory = psycopg2.extras.RealDictConnection
    with contextlib.closing(psycopg2.connect(url, connection_factory=factory)) as connection:
        assert await adapt(connection).select(ECHO, "a") == "a"


def test_a_session_of_any_class_is_not_flushed_and_picks_the_bind_for_writes(url, select):
    primary, replica = engine_for(url, "psycopg"), engine_for("sqlite://", "pysqlite")

    class Routing(Session):
        def get_bind(self, mapper=None, clause=None):
            return primary if isinstance(clause, Update) else replica

    for session in (
        Routing(),
        Session(primary, binds={Order: replica}),
    ):
        with session:
            session.add(order := Order(id=1))
            assert select(adapt(session), ECHO, "a") == "a"
            assert order in session.new
    with pytest.raises(InvalidArgument, match=r"no default bind.*session\.connection"):
        select(adapt(Session(binds={Base: replica, Order: primary})), ECHO, "")


def test_a_scoped_session_and_djangos_proxy_mean_the_enqueueing_threads_own(url, select):
    scoped = scoped_session(sessionmaker(engine_for(url, "psycopg")))
    both_began = threading.Barrier(2, timeout=20)

    def request(name):
        with scoped(), contextlib.closing(db.connection), transaction.atomic():
            scoped.execute(text(statement := f"SET LOCAL application_name = {name}"))
            db.connection.cursor().execute(statement)
            both_began.wait()
            return {select(each, SETTING, "application_name") for each in module_level}

    with django_on(url), ThreadPoolExecutor(2) as threads:
        module_level = [adapt(scoped), adapt(db.connection), adapt("default")]
        assert list(threads.map(request, "ab")) == [{"a"}, {"b"}]


async def test_an_async_scoped_session_never_makes_a_session_that_nobody_commits(url):
    maker = async_sessionmaker(engine_for(url, "asyncpg"))
    scoped = async_scoped_session(maker, asyncio.current_task)
    async with scoped():
        assert await adapt(scoped).select(ECHO, "a") == "a"
        with pytest.raises(InvalidArgument, match="no session in this asyncio task"):
            await asyncio.create_task(adapt(scoped).select(ECHO, "b"))


async def test_the_session_in_an_async_sessions_event_hook_works(url, select):
    async with AsyncSession(engine_for(url, "asyncpg")) as session:
        assert await session.run_sync(lambda inner: select(adapt(inner), ECHO, "a")) == "a"


def test_djangos_connection_is_refused_in_async_code_and_an_unknown_alias_always(url, select):
    with django_on(url):
        assert select(adapt(db.connections["default"]), ECHO, "a") == "a"
        with pytest.raises(InvalidArgument, match="sync_to_async"):
            asyncio.run(adapt(db.connection).select(ECHO, ""))
        with pytest.raises(ValueError, match=r"Pass 'default'$"):
            adapt("postgresql://me:secret@host/shop")
        with pytest.raises(ValueError, match=r"not django\.Atomic\. Pass `django\.db\.connection`"):
            adapt(transaction.atomic())


async def test_what_is_no_open_connection_is_refused_with_what_to_pass(url):
    def refuses(advice, *values):
        for value in values:
            with pytest.raises(ValueError, match=advice):
                adapt(value)

    engine, async_engine = engine_for(url, "psycopg"), engine_for(url, "asyncpg")
    async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as pooled:
        refuses(r"pool\.acquire", pool, pooled.transaction())
    with psycopg.connect(url) as three, contextlib.closing(psycopg2.connect(url)) as two:
        refuses(r"\.connection`", three.cursor(), psycopg.Transaction(three), two.cursor())
    with engine.connect() as core:
        refuses(r"Session\(engine\)", engine, async_engine, sessionmaker(engine), core.begin())
    refuses("is not open", pooled, three, two, core, async_engine.connect())
    with contextlib.closing(sqlite3.connect(":memory:")) as other:
        refuses("must lead to PostgreSQL", other, True, Session, object())


@pytest.mark.slow
async def test_only_the_library_that_was_given_is_imported(tmp_path):
    program = """
import sys
from sqlalchemy.orm import Session
from aqworker.client.transactions import adapt
adapt(Session())
assert not {"django", "asyncpg", "psycopg", "psycopg2", "sqlalchemy.ext.asyncio"} & set(sys.modules)
"""
    done = await processes.run(sys.executable, "-c", program, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
