"""Log lines that say which job they came from."""

import logging

from aqworker import names
from aqworker.context import running_job


def stamp_with_job(record: logging.LogRecord) -> None:
    """Give a record `task_name` and `task_id`, unless a pool process has done so."""
    if not hasattr(record, "task_id"):
        job = running_job.get()
        record.task_name, record.task_id = (job.task, job.id) if job else (None, None)


class TextFormatter(logging.Formatter):
    """One entry is one unindented line, whatever a task's id, message or traceback holds."""

    def format(self, record: logging.LogRecord) -> str:
        stamp_with_job(record)
        source = record.name
        if (task_id := vars(record)["task_id"]) and source != "aqworker":  # ours name their job
            source = f"{vars(record)['task_name']}[{task_id}]"
        text = names.printable(super().format(record), keep="\n\t").replace("\n", "\n    ")
        return f"{self.formatTime(record)} {record.levelname} {names.printable(source)}: {text}"
