"""Servers, as the benchmarks run them."""

import contextlib
import sqlite3

from tests.support.postgres import PostgresServer
from tests.support.servers import RedisServer


class MeasuredRedis(RedisServer):
    def clear(self):
        self.call("FLUSHALL")

    def size(self):
        return self.call("INFO", "memory")["used_memory_dataset"]

    def requests(self):
        """With the commands that scripts have run."""
        return self.call("INFO", "stats")["total_commands_processed"]


class DurablePostgres(PostgresServer):
    """Unlike the tests' server, it flushes each commit to disk, as PostgreSQL does by default."""

    def __init__(self, folder, **settings):
        super().__init__(folder, fsync="on", **settings)

    def clear(self):
        """Leave no table, and no unwritten page to slow the next measurement."""
        self.call("DROP SCHEMA IF EXISTS aqworker, dbos, public CASCADE; CREATE SCHEMA public")
        self.call("CHECKPOINT")

    def size(self):
        """In bytes, with indexes and dead rows."""
        return self.call("SELECT pg_database_size(current_database())")[0][0]


class CountedPostgres(DurablePostgres):
    def __init__(self, folder):
        super().__init__(folder, shared_preload_libraries="pg_stat_statements")

    def requests(self):
        self.call("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
        return int(self.call("SELECT coalesce(sum(calls), 0) FROM pg_stat_statements")[0][0])


class SqliteFile(contextlib.AbstractContextManager):
    requests = None

    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.url = folder, f"sqlite:///{folder}/queue.db"

    def __exit__(self, *exc_info):
        pass

    def clear(self):
        for file in self.folder.glob("queue.db*"):
            if file.is_file():
                file.unlink()

    def size(self):
        with contextlib.closing(sqlite3.connect(self.folder / "queue.db")) as db:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return db.execute(query).fetchone()[0]
