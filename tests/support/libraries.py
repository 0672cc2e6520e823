"""An application's connection in each library that `options(transaction=...)` takes.

They have one interface, so that a test is written once for all of them.
"""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import asyncpg
import psycopg
import psycopg2
from django import db
from django.apps import apps
from django.conf import UserSettingsHolder, global_settings, settings
from django.db import transaction
from django.utils.functional import empty
from sqlalchemy import Connection, NullPool, create_engine, make_url, text
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, create_async_engine
from sqlalchemy.orm import Session


class _Undo(Exception):
    pass


class Connected:
    """`atomic` makes the library's own block: a transaction, or within one a savepoint."""

    def __init__(self, handle, atomic, run):
        self.handle, self._atomic, self._run = handle, atomic, run

    def block(self):
        return self._atomic()

    @contextlib.asynccontextmanager
    async def rolled_back(self):
        with contextlib.suppress(_Undo):
            async with self.block():
                yield
                raise _Undo

    async def execute(self, statement):
        await self._run(statement)

    async def enqueue(self, work, **options):
        return await work.options(transaction=self.handle, **options).enqueue()

    async def enqueue_many(self, app, calls):
        return await app.enqueue_many(call.options(transaction=self.handle) for call in calls)


class ConnectedInThread(Connected):
    """A blocking library, used from one thread and through the `_sync` methods."""

    def __init__(self, handle, atomic, run, in_thread):
        super().__init__(handle, atomic, run)
        self.in_thread = in_thread

    def block(self):
        return _entered(self._atomic, self.in_thread)

    async def execute(self, statement):
        await self.in_thread(self._run, statement)

    async def enqueue(self, work, **options):
        return await self.in_thread(work.options(transaction=self.handle, **options).enqueue_sync)

    async def enqueue_many(self, app, calls):
        calls = [call.options(transaction=self.handle) for call in calls]
        return await self.in_thread(app.enqueue_many_sync, calls)


@contextlib.asynccontextmanager
async def _entered(make_manager, in_thread):
    stack = contextlib.ExitStack()
    value = await in_thread(lambda: stack.enter_context(make_manager()))
    try:
        yield value
    except BaseException as error:
        await in_thread(stack.__exit__, type(error), error, error.__traceback__)
        raise
    await in_thread(stack.close)


def _blocking(connect):
    @contextlib.asynccontextmanager
    async def connect_in_thread(url):
        with ThreadPoolExecutor(1) as thread:

            def in_thread(*call):
                return asyncio.wrap_future(thread.submit(*call))

            async with _entered(
                lambda: contextlib.contextmanager(connect)(url), in_thread
            ) as parts:
                yield ConnectedInThread(*parts, in_thread)

    return connect_in_thread


def _awaiting(connect):
    @contextlib.asynccontextmanager
    async def connected(url):
        async with contextlib.asynccontextmanager(connect)(url) as parts:
            yield Connected(*parts)

    return connected


@_awaiting
async def _asyncpg(url):
    async with (
        asyncpg.create_pool(url, min_size=1, statement_cache_size=0) as pool,
        pool.acquire() as connection,
    ):
        yield connection, connection.transaction, connection.execute


@_awaiting
async def _async_psycopg(url):
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        yield connection, connection.transaction, connection.execute


@_blocking
def _psycopg(url):
    with psycopg.connect(url) as connection:
        yield connection, connection.transaction, connection.execute


@_blocking
def _psycopg2(url):
    def run(statement):
        connection.cursor().execute(statement)

    @contextlib.contextmanager
    def savepoint():
        run("SAVEPOINT inner_block")
        try:
            yield
        except BaseException:
            run("ROLLBACK TO inner_block")
            raise
        finally:
            run("RELEASE inner_block")

    @contextlib.contextmanager
    def atomic():
        blocks.append(savepoint() if blocks else connection)
        try:
            with blocks[-1]:
                yield
        finally:
            blocks.pop()

    blocks = []
    with contextlib.closing(psycopg2.connect(url)) as connection:
        yield connection, atomic, run


def engine_for(url, driver):
    """Return an engine that keeps no connections, and so needs no disposal."""
    url = make_url(url)
    url = url.set(drivername=f"{url.get_backend_name()}+{driver}")
    is_async = driver in ("asyncpg", "psycopg_async", "aiosqlite")
    return (create_async_engine if is_async else create_engine)(url, poolclass=NullPool)


def _parts_of(handle):
    def atomic():
        return handle.begin_nested() if handle.in_transaction() else handle.begin()

    return handle, atomic, lambda statement: handle.execute(text(statement))


def _sqlalchemy(kind, driver):
    def connect(url):
        with kind(engine_for(url, driver)) as handle:
            yield _parts_of(handle)

    async def connect_async(url):
        async with kind(engine_for(url, driver)) as handle:
            yield _parts_of(handle)

    return _blocking(connect) if kind in (Session, Connection) else _awaiting(connect_async)


@contextlib.contextmanager
def django_on(url, **options):
    """Configure Django for a while, since other tests need it unconfigured."""
    url = make_url(url)
    engine = "sqlite3" if url.drivername == "sqlite" else "postgresql"
    place = {"NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port}
    databases = {"default": {"ENGINE": f"django.db.backends.{engine}", **place, **options}}
    settings._wrapped = UserSettingsHolder(global_settings)
    try:
        with (
            mock.patch.dict(vars(db.connections), vars(db.ConnectionHandler(databases))),
            mock.patch.object(apps, "ready", True),
        ):
            try:
                yield db.connection
            finally:
                db.connections.close_all()
    finally:
        settings._wrapped = empty


@_blocking
def _django(url):
    with django_on(url) as connection:
        yield connection, transaction.atomic, lambda sql: connection.cursor().execute(sql)


ON_POSTGRES = {
    "asyncpg": _asyncpg,
    "psycopg": _psycopg,
    "async psycopg": _async_psycopg,
    "psycopg2": _psycopg2,
    "Session": _sqlalchemy(Session, "psycopg2"),
    "Connection": _sqlalchemy(Connection, "psycopg"),
    "AsyncSession": _sqlalchemy(AsyncSession, "asyncpg"),
    "AsyncConnection": _sqlalchemy(AsyncConnection, "psycopg_async"),
    "Django": _django,
}
ON_SQLITE = {
    "Session": _sqlalchemy(Session, "pysqlite"),
    "AsyncSession": _sqlalchemy(AsyncSession, "aiosqlite"),
    "Django": _django,
}
ASYNC = [name for name in ON_POSTGRES if name.lower().startswith("async")]
