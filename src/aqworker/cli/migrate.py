"""`aqworker migrate`."""

import asyncio
from typing import Annotated

import typer

from aqworker.cli.app_source import AppSource
from aqworker.cli.output import say
from aqworker.drivers.postgres.schema import script
from aqworker.errors import ImproperlyConfigured

SqlFlag = Annotated[
    bool, typer.Option("--sql", help="Print the SQL, for psql, Alembic or Django. Do not connect.")
]


def migrate(source: AppSource, sql: SqlFlag = False) -> None:
    """Create or upgrade the schema in PostgreSQL, as the broker, the store and the outbox."""
    if sql:
        say(script.script().rstrip())
        return
    settings = source.load().conf
    urls = [settings.broker, settings.store, settings.outbox]
    if not (databases := dict.fromkeys(url for url in urls if url and url.has_outbox)):
        raise ImproperlyConfigured(
            "only PostgreSQL has a schema to migrate, and it is not the broker, the store or the "
            "outbox. Name your app with -A, or give --broker postgresql://..."
        )
    from aqworker.drivers.postgres.schema import migrations

    for url in databases:
        before = asyncio.run(migrations.migrate(url, settings.broker_connection_timeout))
        done = (
            "already at" if before == script.VERSION else "upgraded to" if before else "created at"
        )
        say(f"{url}: the schema aqworker is {done} version {script.VERSION}.")
