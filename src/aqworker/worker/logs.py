"""Log lines that say which job they came from."""

import logging

from aqworker import names
from aqworker.context import running_job


def stamp_with_job(record: logging.LogRecord) -> bool:
    """Give a record `task_name` and `task_id`, unless a pool process or its author has."""
    job = running_job.get()
    vars(record).setdefault("task_name", job and job.task)
    vars(record).setdefault("task_id", job and job.id)
    return True


def all_loggers() -> list[logging.Logger]:
    known = [logging.root, *logging.root.manager.loggerDict.values()]
    return [each for each in known if isinstance(each, logging.Logger)]


def stamp_all_handlers() -> None:
    """Let the app's own formats name the job. A record factory would clash with `extra=`."""
    for logger in all_loggers():
        for handler in logger.handlers:
            handler.addFilter(stamp_with_job)


class TextFormatter(logging.Formatter):
    """One entry is one unindented line, whatever a task's id, message or traceback holds."""

    def format(self, record: logging.LogRecord) -> str:
        stamp_with_job(record)
        source = record.name
        if (task := vars(record)["task_name"]) and source != "aqworker":  # ours name their job
            source = f"{task}[{vars(record)['task_id']}]"
        text = names.printable(super().format(record), keep="\n\t").replace("\n", "\n    ")
        return f"{self.formatTime(record)} {record.levelname} {names.printable(source)}: {text}"
