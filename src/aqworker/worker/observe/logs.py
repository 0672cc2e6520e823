"""The log that a worker writes by itself: its formats and files."""

import functools
import io
import json
import logging
import sys
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path
from typing import NamedTuple

from aqworker.config import names
from aqworker.errors import ImproperlyConfigured
from aqworker.worker.node import expand_path
from aqworker.worker.observe.log_routing import OwnLog, keep_enabled, stamp_with_job, take_over

logger = logging.getLogger("aqworker")

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class TextFormatter(logging.Formatter):
    """One entry is one unindented line, whatever a task's id, message or traceback holds."""

    def format(self, record: logging.LogRecord) -> str:
        stamp_with_job(record)
        source = record.name
        if (task := vars(record)["task_name"]) and source != "aqworker":  # ours name their job
            source = f"{task}[{vars(record)['task_id']}]"
        text = names.printable(super().format(record), keep="\n\t").replace("\n", "\n    ")
        return f"{self.formatTime(record)} {record.levelname} {names.printable(source)}: {text}"


class JsonFormatter(logging.Formatter):
    """One object per line, with whatever was passed in `extra=`."""

    def format(self, record: logging.LogRecord) -> str:
        stamp_with_job(record)
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": super().format(record),
        }
        extras = {k: v for k, v in vars(record).items() if k not in _STANDARD and v is not None}
        return json.dumps(extras | entry, default=str, skipkeys=True)


class _FilePerProcess(logging.Handler):
    """The worker writes its children's records too, each to the file for that child's index."""

    def __init__(self, pattern: str, node: str) -> None:
        super().__init__()
        self._start = Path.cwd()
        self._path_of = functools.cache(
            lambda index: self._start / expand_path(pattern, node, index)
        )
        self._files: dict[Path, logging.Handler] = {}
        self.path: Path = self._path_of(0)
        try:
            self._file(self.path)
        except OSError as error:
            raise ImproperlyConfigured(f"cannot log to {self.path}: {error.strerror}") from None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            file = self._file(self._path_of(getattr(record, "pool_index", 0)))
        except OSError:
            file = self._files[self.path]
        file.setFormatter(self.formatter)
        file.emit(record)

    def _file(self, path: Path) -> logging.Handler:
        if path not in self._files:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._files[path] = WatchedFileHandler(path, encoding="utf-8")  # follows logrotate
        return self._files[path]


class LogTarget(NamedTuple):
    """Where the worker's own log goes. There is no path if that is standard error."""

    handler: logging.Handler
    path: Path | None

    def announce(self, banner: str) -> None:
        """Write the banner whatever the level, and as it is only where a person reads it."""
        if self.path is None and isinstance(self.handler.formatter, TextFormatter):
            print(banner, file=sys.stderr, flush=True)
        else:
            self.handler.handle(
                logging.LogRecord("aqworker", logging.INFO, "", 0, banner, (), None)
            )


def set_up(level: str | None, form: str, logfile: str | None, node: str) -> LogTarget:
    """Configure a worker process's output. Unless told how, an app's own set-up stands."""
    if level is not None:
        logging.root.setLevel(level.upper())
        if logger.level == logging.NOTSET:  # the app may yet give the root another level
            logger.setLevel(level.upper())
    capture_warnings()
    print_by_line()
    file = _FilePerProcess(logfile, node) if logfile else None
    handler = file or logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if form == "json" else TextFormatter())
    if not logging.root.handlers:  # or the first `logging.info` would add one of its own
        logging.root.addHandler(handler)
    take_over(OwnLog(handler, replaces_console=bool(file) or form == "json"))
    return LogTarget(handler, file.path if file else None)


def capture_warnings() -> None:
    """Send warnings to the log, where a later configuration does not lose them in passing."""
    logging.captureWarnings(True)
    keep_enabled(logging.getLogger("py.warnings"))


def print_by_line(encoding: str | None = None, errors: str | None = None) -> None:
    """Python holds back what is printed to a pipe or a file, and a kill would lose it."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.closed:
        sys.stdout.reconfigure(line_buffering=True, encoding=encoding, errors=errors)
