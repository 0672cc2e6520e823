import asyncio
import subprocess
import sys

import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

from aqworker.config.urls import parse_url
from aqworker.drivers.postgres.schema import script
from aqworker.drivers.postgres.schema.migrations import migrate
from aqworker.errors import ImproperlyConfigured

VERSIONS = "SELECT array_agg(version ORDER BY version) FROM aqworker.migrations"
PRESENT = list(range(1, script.VERSION + 1))
NOW, NEXT = script.VERSION, script.VERSION + 1


@pytest.fixture
def as_admin(postgres_server, database):
    return lambda *statement: postgres_server.call(*statement, database=database)


@pytest.fixture
def next_release(monkeypatch):
    def install(statements):
        earlier = script.statements_of
        monkeypatch.setattr(script, "VERSION", NEXT)
        monkeypatch.setattr(
            script, "statements_of", lambda each: statements if each == NEXT else earlier(each)
        )

    return install


async def test_many_can_create_the_schema_at_once_beside_an_open_transaction(
    connect, postgres_server, database, url, other
):
    isolation = "default_transaction_isolation = 'repeatable read'"
    postgres_server.call(f"ALTER DATABASE {database} SET {isolation}")
    with other.transaction():
        other.execute("LOCK t")
        found = await asyncio.gather(*(connect(url).value(VERSIONS) for _ in range(8)))
    assert found == [PRESENT] * 8


async def test_a_role_can_fill_an_empty_schema_that_was_made_for_it(
    connect, postgres_server, database, as_admin
):
    role = postgres_server.new_role()
    as_admin(f"CREATE SCHEMA aqworker AUTHORIZATION {role}")
    assert await connect(postgres_server.url_of(database, role)).value(VERSIONS) == PRESENT


async def test_a_role_without_rights_is_told_each_step(
    connect, postgres_server, database, as_admin
):
    role = postgres_server.new_role()
    postgres = connect(postgres_server.url_of(database, role))
    with pytest.raises(ImproperlyConfigured, match=r"permission denied.*`aqworker migrate`"):
        await postgres.connect()
    await migrate(parse_url(postgres_server.url_of(database)), 10)
    with pytest.raises(ImproperlyConfigured, match=r"SELECT aqworker\.grant_to"):
        await postgres.connect()
    as_admin("SELECT aqworker.grant_to(%s)", role)
    await postgres.connect()
    with pytest.raises(ImproperlyConfigured, match="permission denied"):
        await postgres.fetch("CREATE TABLE aqworker.mine ()")


async def test_a_dropped_schema_is_made_again_but_a_damaged_one_is_not_hidden(
    connect, url, as_admin
):
    postgres = connect(url)
    await asyncio.gather(*(postgres.value(VERSIONS) for _ in range(4)))
    as_admin("DROP SCHEMA aqworker CASCADE")
    assert await asyncio.gather(*(postgres.value(VERSIONS) for _ in range(4))) == [PRESENT] * 4
    as_admin("DROP TABLE aqworker.leases CASCADE")
    with pytest.raises(ImproperlyConfigured, match=r"incomplete.*aqworker\.leases"):
        await postgres.fetch("TABLE aqworker.leases")


async def test_a_newer_schema_is_refused_with_both_versions(connect, url, as_admin):
    await migrate(parse_url(url), 10)
    as_admin("INSERT INTO aqworker.migrations VALUES (%s)", NEXT)
    for use in (connect(url).connect, lambda: migrate(parse_url(url), 10)):
        with pytest.raises(ImproperlyConfigured, match=f"version {NEXT}, .* version {NOW}\\."):
            await use()


async def test_a_newer_schema_is_noticed_on_a_connection_that_is_in_use(
    connect, url, as_admin, monkeypatch
):
    await (postgres := connect(url)).connect()
    as_admin("INSERT INTO aqworker.migrations VALUES (%s)", NEXT)
    monkeypatch.setattr("aqworker.drivers.postgres.connection.pool._SCHEMA_TRUSTED_FOR", 0)
    for _ in range(2):
        with pytest.raises(ImproperlyConfigured, match=f"version {NEXT}, .* version {NOW}\\."):
            await postgres.fetch("DELETE FROM aqworker.migrations")


async def test_an_older_schema_is_refused_until_it_is_migrated(
    connect, postgres_server, database, url, as_admin, next_release
):
    assert await migrate(parse_url(url), 10) == 0
    as_admin("SELECT aqworker.grant_to(%s)", role := postgres_server.new_role())
    next_release("CREATE TABLE aqworker.later AS SELECT 7;")
    with pytest.raises(ImproperlyConfigured, match=f"{NOW}, .* {NEXT}\\. Run `aqworker migrate`"):
        await connect(url).connect()
    assert [await migrate(parse_url(url), 10) for _ in range(2)] == [NOW, NEXT]
    assert await connect(postgres_server.url_of(database, role)).value("TABLE aqworker.later") == 7


async def test_a_migration_that_fails_changes_nothing(url, as_admin, next_release):
    next_release("SELECT nothing;")
    with pytest.raises(ImproperlyConfigured, match='"nothing" does not exist'):
        await migrate(parse_url(url), 10)
    assert as_admin("SELECT to_regnamespace('aqworker')") == [(None,)]


def test_the_sql_can_be_pasted_into_a_python_file():
    assert not sqlalchemy.text(script.script()).compile().params, "it takes :word for a parameter"
    assert not any(each in script.script() for each in ("\\", '"""'))
    assert script.script().isascii()


@pytest.mark.libraries
@pytest.mark.parametrize("library", ["asyncpg", "psycopg", "psycopg2"])
async def test_the_sql_runs_as_alembic_runs_it(postgres_server, database, as_admin, library):
    url = postgres_server.url_of(database).replace("://", f"+{library}://")

    def upgrade(connection):
        with connection.begin() as transaction:
            connection.execute(sqlalchemy.text(script.script()))
            transaction.rollback()
        assert as_admin("SELECT to_regnamespace('aqworker')") == [(None,)]
        with connection.begin():
            settings = connection.execute(sqlalchemy.text("SHOW ALL")).all()
            for _ in range(2):
                connection.execute(sqlalchemy.text(script.script()))
            assert connection.execute(sqlalchemy.text("SHOW ALL")).all() == settings

    if library == "asyncpg":
        async with create_async_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
            await connection.run_sync(upgrade)
    else:
        with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
            upgrade(connection)
    bodies = as_admin("SELECT prosrc FROM pg_proc WHERE pronamespace = 'aqworker'::regnamespace")
    assert bodies
    assert all(body in script.script() for (body,) in bodies)


@pytest.mark.libraries
def test_the_sql_runs_in_a_django_migration(postgres_server, database, as_admin):
    program = f"""if True:
        import sys
        from django.conf import settings
        from django.db import connection, migrations
        place = dict(NAME="{database}", HOST="127.0.0.1", PORT={postgres_server.port})
        engine = dict(ENGINE="django.db.backends.postgresql", USER="postgres")
        settings.configure(DATABASES=dict(default=engine | place))
        step = migrations.RunSQL(sys.stdin.read())
        for _ in range(2):
            with connection.schema_editor() as editor:
                step.database_forwards("shop", editor, None, None)
    """
    subprocess.run([sys.executable, "-c", program], input=script.script(), text=True, check=True)
    assert as_admin(VERSIONS) == [(PRESENT,)]
