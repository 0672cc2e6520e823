import psycopg
import pytest

from tests.support.postgres_connections import Connections, end_sessions


@pytest.fixture
async def connect():
    async with Connections() as connections:
        yield connections


@pytest.fixture(scope="session")
def _spare_database(postgres_server):
    return postgres_server.new_database()


@pytest.fixture
def database(postgres_server, _spare_database):
    """The name of a database with no schema, no sessions and no settings."""
    postgres_server.call(f"ALTER DATABASE {(name := _spare_database)} RESET ALL")
    found = postgres_server.call("SELECT pid FROM pg_stat_activity WHERE datname = %s", name)
    end_sessions(postgres_server, [pid for (pid,) in found])
    empty = "DROP SCHEMA IF EXISTS aqworker CASCADE; DROP TABLE IF EXISTS t"
    postgres_server.call(empty, database=name)
    return name


@pytest.fixture(params=["postgres_server", "pgbouncer"])
def route(request):
    """The server, and then a pooler in front of it."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def url(route, database):
    return route.url_of(database)


@pytest.fixture
def other(postgres_server, database):
    """A session of the application's, and its table `t`."""
    with psycopg.connect(postgres_server.url_of(database), autocommit=True) as session:
        session.execute("CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0, name text UNIQUE)")
        session.execute("INSERT INTO t (id) VALUES (1), (2)")
        yield session
