"""The memo in which a job of `django.tasks` carries its options."""

from dataclasses import dataclass
from datetime import UTC, datetime
from types import SimpleNamespace

from aqworker.integrations.django.backend import results


@dataclass(frozen=True)
class _Task:
    """Django's own class cannot be made without its settings, which a process gets only once."""

    backend: str = "default"
    queue_name: str = "default"
    priority: int = 0
    run_after: datetime | None = None


def django_memo(data):
    record = SimpleNamespace(memo=data.decode(errors="replace"))
    task = results._as_enqueued(_Task(), record)
    record.memo = str(results.Memo.of(task))
    assert results._as_enqueued(_Task(), record) == task


def seeds():
    task = _Task("mail", "urgent", 5, datetime(2030, 1, 1, tzinfo=UTC))
    return {django_memo: [str(results.Memo.of(task)).encode()]}
