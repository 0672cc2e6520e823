"""PostgreSQL, as every benchmark runs it."""

from tests.support.postgres import PostgresServer


class DurablePostgres(PostgresServer):
    """Unlike the tests' server, it flushes each commit to disk, as PostgreSQL does by default."""

    def __init__(self, folder, **settings):
        super().__init__(folder, fsync="on", **settings)

    def clear(self):
        """Leave no table, and no unwritten page to slow the next measurement."""
        self.call("DROP SCHEMA IF EXISTS aqworker, public CASCADE; CREATE SCHEMA public")
        self.call("CHECKPOINT")

    def size(self):
        """In bytes, with indexes and dead rows."""
        return self.call("SELECT pg_database_size(current_database())")[0][0]
