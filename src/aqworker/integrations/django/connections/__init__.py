"""Looking after Django's database connections for every kind of task.

Django keeps connections by thread. Each thread that runs a task's code has a `ConnectionHolder`,
which cleans up around the task as Django does around a request. A coroutine gets a `TaskThread`
for its `sync_to_async` calls, as an async view does. The `Quota` bounds how many are connected.
"""

from aqworker.integrations.django.connections.holders import close_idle
from aqworker.integrations.django.connections.other_threads import on_connection
from aqworker.integrations.django.connections.scopes import scope_for

__all__ = ["close_idle", "on_connection", "scope_for"]
