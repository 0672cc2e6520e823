"""Reading the rows of Celery's database backend without letting them run code.

Before 5.7 that backend pickles every result, whatever the serializer, and reads a task's row before
it writes it. From 5.7 on it still falls back to pickle for such rows.
"""

import functools
import io
import pickle
from types import SimpleNamespace
from typing import Any

_DATA = {
    "builtins": {"bytearray", "complex", "frozenset", "set"},
    "collections": {"OrderedDict"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "uuid": {"UUID"},
}
_PICKLE_BEGINS = b"\x80"


class _DataReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _DATA.get(module, ()):
            raise pickle.UnpicklingError(
                f"a stored result holds a pickled {module}.{name}, and only plain data is read"
            )
        return super().find_class(module, name)


def read_data(row: bytes) -> Any:
    return _DataReader(io.BytesIO(row)).load()


def decode(backend: Any, row: bytes | None) -> Any:
    """Read a result that any version of Celery has stored."""
    if row is None:
        return None
    is_pickle = len(row) > 1 and row[:1] == _PICKLE_BEGINS  # that byte alone is msgpack's {}
    return read_data(row) if is_pickle else backend.decode(bytes(row))


def read_only_data(backend: Any) -> None:
    """Restrict a database backend."""
    backend._decode_stored_result = functools.partial(decode, backend)
    for model in backend.task_cls, backend.taskset_cls:
        if hasattr(column := model.__table__.c.result.type, "pickler"):
            column.pickler = SimpleNamespace(dumps=pickle.dumps, loads=read_data)
