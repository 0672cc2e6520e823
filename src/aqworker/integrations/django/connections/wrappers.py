"""What is done to one of Django's connection objects, from its own thread or from another."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Wrapper = Any
"""A `BaseDatabaseWrapper`. Its `connection` is the driver's own, or None."""

_ORDINARY = re.compile(
    r"(\s|\(|/\*.*?\*/|--.*?\n)*+(SELECT|INSERT|UPDATE|DELETE|WITH|SAVEPOINT|RELEASE|ROLLBACK)\b",
    re.IGNORECASE | re.DOTALL,
)
_STATEFUL = ("advisory_lock", "get_lock", "set_config", "into temp", ";")
_SOURCE = re.compile(r'\bfrom\s++(?:[\w."]++\s*+(\())?')
_CALL = re.compile(r"\b(?!pg_)\w++\(")


def may_leave_session_state(sql: object) -> bool:
    """Whether a statement may leave something in its session: a setting, a lock or a table."""
    if not (isinstance(sql, str) and _ORDINARY.match(sql)):
        return True
    lowered = sql.lower().rstrip("; \n")
    return any(word in lowered for word in _STATEFUL) or _calls_a_function(lowered)


def _calls_a_function(lowered: str) -> bool:
    """Whether it queries a function and not a table, as `SELECT set_tenant(7)` does."""
    if not lowered.lstrip().startswith("select"):
        return False
    source = _SOURCE.search(lowered)
    return bool(source[1] if source else _CALL.search(lowered))


def is_in_transaction(wrapper: Wrapper) -> bool:
    return wrapper.connection is not None and not wrapper.autocommit


def pool_size(wrapper: Wrapper) -> int | None:
    """Return the size of Django's own pool of connections, if the database has one."""
    if wrapper.vendor == "postgresql" and (pool := wrapper.pool):
        return int(pool.max_size)
    return None


def can_be_detached(wrapper: Wrapper) -> bool:
    """Only PostgreSQL can reset a session. A pool's connection goes back to the pool instead."""
    is_free = wrapper.connection is not None and wrapper.autocommit
    return is_free and wrapper.vendor == "postgresql" and not pool_size(wrapper)


def check_before_next_use(wrapper: Wrapper) -> None:
    """Ignore CONN_HEALTH_CHECKS: a user can repeat a failed request, but a job would be lost."""
    wrapper.health_check_enabled, wrapper.health_check_done = True, False


def close_if_obsolete(wrapper: Wrapper) -> None:
    """Do what Django does between requests. An error here fails no task."""
    try:
        wrapper.close_if_unusable_or_obsolete()
    except Exception:
        close(wrapper)
    check_before_next_use(wrapper)


def close(wrapper: Wrapper) -> None:
    """Close it, and forget any `atomic` block, in which Django would never connect again."""
    wrapper.in_atomic_block = wrapper.closed_in_transaction = wrapper.needs_rollback = False
    wrapper.atomic_blocks, wrapper.savepoint_ids = [], []
    with _shared(wrapper), contextlib.suppress(Exception):  # it is gone in any case
        wrapper.close()


def end_session(wrapper: Wrapper) -> None:
    """Close it. Django's pool would pass the session on, with its settings and locks."""
    if pool_size(wrapper):
        try:
            _reset_session(wrapper.connection)
            wrapper._configure_connection(wrapper.connection)
        except Exception:  # as it does in a transaction
            wrapper.connection.close()
    close(wrapper)


def _reset_session(connection: Any) -> None:
    with connection.cursor() as cursor:
        cursor.execute("DISCARD ALL")


def cancel_query(wrapper: Wrapper) -> None:
    """Ask the server to stop what another thread is running. MySQL's drivers cannot."""
    connection = wrapper.connection
    for name in ("cancel_safe", "cancel", "interrupt"):
        if cancel := getattr(connection, name, None):
            with contextlib.suppress(Exception):  # the query then runs to its end
                cancel()
            return


@dataclass(frozen=True)
class Detached:
    """A driver's connection on its way from one thread's wrapper to another's."""

    connection: Any
    close_at: float | None

    @classmethod
    def take_from(cls, wrapper: Wrapper) -> "Detached":
        connection, wrapper.connection = wrapper.connection, None
        close(wrapper)  # a backend that remembers what it has set in the session forgets it here
        return cls(connection, wrapper.close_at)

    def give_to(self, wrapper: Wrapper) -> bool:
        """Make its session as good as new, and say whether it still works. If not, close it."""
        wrapper.connection = self.connection
        try:
            _reset_session(self.connection)
        except wrapper.Database.Error:
            close(wrapper)
            return False
        wrapper.close_at = self.close_at
        return True


@contextlib.contextmanager
def _shared(wrapper: Wrapper) -> Iterator[None]:
    wrapper.inc_thread_sharing()
    try:
        yield
    finally:
        wrapper.dec_thread_sharing()
