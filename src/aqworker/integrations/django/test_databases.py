"""Following a test runner's databases, which it creates, renames and drops with no signal."""

import json
import os

from django.db import connections
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper

from aqworker.integrations.django import database_url, project
from aqworker.integrations.django.connections import close_idle

_INHERITED = "_AQWORKER_TEST_DATABASES"

_real_names: dict[str, object] = {}


def note_real_names() -> None:
    _real_names.update(_names())
    database_url.guarded_names.update(_names())


def on_connection(connection: BaseDatabaseWrapper, **_: object) -> None:
    database_url.note_use(connection.alias)
    if connection.alias == NO_DB_ALIAS:
        _disconnect()
    elif (names := _names()) != _real_names:
        os.environ[_INHERITED] = json.dumps(names)


def use_inherited_names() -> None:
    """A pool process of a test's worker would otherwise run its tasks on the real databases."""
    for alias, name in json.loads(os.environ.get(_INHERITED, "{}")).items():
        connections.settings[alias]["NAME"] = name


def _names() -> dict[str, str]:
    return {alias: str(each["NAME"]) for alias, each in connections.settings.items()}


def _disconnect() -> None:
    """Django is about to copy or drop a database, which PostgreSQL refuses while it is in use."""
    if project.adopted:
        project.adopted.app._client.close_sync()
        close_idle()
