"""Reading many tasks' rows from a database in one query. All of this blocks.

The backends themselves read one at a time, rebuild exceptions, and unpickle.
"""

from collections.abc import Callable, Sequence
from typing import Any

from aqworker.integrations.celery import databases
from aqworker.integrations.celery.calling.task_meta import TaskMeta
from aqworker.integrations.celery.results import pickles


def read(backend: Any, ids: Sequence[str]) -> dict[str, TaskMeta]:
    """Leave out the tasks that have no row."""
    return (_from_django if databases.is_django(backend) else _from_sqlalchemy)(backend, ids)


def _from_django(backend: Any, ids: Sequence[str]) -> dict[str, TaskMeta]:
    rows = backend.TaskModel._default_manager.filter(task_id__in=ids)
    return _metas(rows, lambda row: backend.decode_content(row, row.result))


def _from_sqlalchemy(backend: Any, ids: Sequence[str]) -> dict[str, TaskMeta]:
    from sqlalchemy import LargeBinary, select, type_coerce

    task = backend.task_cls.__table__.c
    as_bytes = type_coerce(task.result, LargeBinary).label("result")
    query = select(task.task_id, task.status, task.traceback, as_bytes)
    with backend.ResultSession() as session:
        rows = session.execute(query.where(task.task_id.in_(ids))).all()
    return _metas(rows, lambda row: pickles.decode(backend, row.result))


def _metas(rows: Any, decode: Callable[[Any], Any]) -> dict[str, TaskMeta]:
    metas = {}
    for row in rows:
        try:
            metas[row.task_id] = TaskMeta(row.status, decode(row), row.traceback or "")
        except Exception as error:
            metas[row.task_id] = TaskMeta.unreadable(error)
    return metas
