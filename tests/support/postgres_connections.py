"""The driver's connections, and what the server knows of them."""

import contextlib
import dataclasses

from aqworker.config.credentials import Credentials
from aqworker.config.urls import parse_url
from aqworker.drivers.postgres.connection.connection import PostgresConnection


class Connections(contextlib.AsyncExitStack):
    def __call__(self, url, namespace="aq", timeout=10, provider=None):
        url = dataclasses.replace(parse_url(url), credentials=provider and Credentials(provider))
        self.push_async_callback((made := PostgresConnection(url, namespace, timeout)).close)
        return made


def sessions(server, database, condition="true"):
    """Return the process ids of aqworker's sessions."""
    query = "SELECT pid FROM pg_stat_activity WHERE (datname, application_name) = (%s, 'aqworker')"
    return {pid for (pid,) in server.call(f"{query} AND {condition}", database)}


def end_sessions(server, pids):
    server.call("SELECT pg_terminate_backend(pid) FROM unnest(%s::int[]) pid", list(pids))
    while server.call("SELECT 1 FROM pg_stat_activity WHERE pid = ANY(%s)", list(pids)):
        pass
