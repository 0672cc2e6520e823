import subprocess

import pytest

from aqworker.drivers.postgres.schema.script import VERSION
from tests.support.servers import free_port

pytestmark = pytest.mark.on("sqlite")


async def test_migrate_covers_each_database_once(cli, conf, postgres_server):
    first, second = (postgres_server.url_of(postgres_server.new_database()) for _ in range(2))
    conf |= {"broker_url": first, "outbox_url": second.replace("://", "+asyncpg://")}
    for state in ("created", "already"):
        assert (await cli("migrate")).stdout.splitlines() == [
            f"{url}: the schema aqworker is {state} at version {VERSION}."
            for url in (first, second)
        ]


async def test_migrate_says_why_it_cannot(cli, conf):
    assert "only PostgreSQL has a schema" in (await cli("migrate", status=2)).stderr
    conf["outbox_url"] = f"postgresql://u:hunter2@127.0.0.1:{free_port()}/shop"
    error = (await cli("migrate", status=69)).stderr
    assert error.startswith("Error: cannot reach postgresql://u:***@")


async def test_the_printed_sql_needs_no_server_and_runs_twice_through_psql(cli, postgres_server):
    sql = (await cli("migrate", "--sql")).stdout
    url = postgres_server.url_of(database := postgres_server.new_database())
    psql = [postgres_server.psql, "-Xq1", "-v", "ON_ERROR_STOP=1", "-f", "-", url]
    subprocess.run(psql, input=sql * 2, text=True, check=True)
    found = postgres_server.call("SELECT max(version) FROM aqworker.migrations", database=database)
    assert found == [(VERSION,)]
