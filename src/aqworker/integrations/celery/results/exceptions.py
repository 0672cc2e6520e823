"""A job's failure as the exception that a Celery caller expects."""

import functools

from celery import exceptions

from aqworker import errors
from aqworker.formats import error_args, records
from aqworker.formats.codec.classes import class_name, imported_class
from aqworker.formats.message import Message
from aqworker.formats.records import Failure
from aqworker.integrations.celery.results.values import value_of

_BY_CLASS: dict[str, type[Exception]] = {
    class_name(errors.SoftTimeLimitExceeded): exceptions.SoftTimeLimitExceeded,
    class_name(errors.TimeLimitExceeded): exceptions.TimeLimitExceeded,
    class_name(errors.Reject): exceptions.Reject,
    class_name(errors.TaskRevoked): exceptions.TaskRevokedError,
    class_name(errors.InvalidArgument): TypeError,
}
_BY_CAUSE: dict[str, type[Exception]] = {
    "WorkerLost": exceptions.WorkerLostError,
    errors.InvalidArgument.__name__: TypeError,
}
_RETRY_LATER = class_name(errors.RetryLater)


def revocation(failure: Failure | None) -> Exception:
    """The reason is one word, as Celery's own are: revoked, expired or purged."""
    return exceptions.TaskRevokedError((failure or records.REVOKED).type.lower())


def exception_for(job: Message, failure: Failure, is_final: bool = True) -> tuple[Exception, str]:
    """Return the exception and its traceback. Operators read Celery's backend, so no secrets."""
    safe, _ = records.safe_errors(job, failure)
    assert safe is not None
    if failure.type == "UnknownTask" and not failure.class_path:
        return exceptions.NotRegistered(job.task), ""
    if celery_class := _celery_class(failure, is_final):
        return celery_class(safe.message), safe.traceback
    kind = _class_named(failure.class_path or f"{errors.__name__}:{failure.type}")
    if not failure.args:
        return kind(safe.message), safe.traceback
    return kind(*map(value_of, error_args.without_secrets(failure.args, job))), safe.traceback


def _celery_class(failure: Failure, is_final: bool) -> type[Exception] | None:
    if not failure.class_path:
        return _BY_CAUSE.get(failure.type)
    if failure.class_path == _RETRY_LATER and is_final:
        return exceptions.MaxRetriesExceededError
    if (kind := imported_class(failure.class_path)) and not issubclass(kind, Exception):
        return exceptions.WorkerLostError  # a SystemExit would end the caller's process
    return _BY_CLASS.get(failure.class_path)


@functools.lru_cache(maxsize=256)
def _class_named(class_path: str) -> type[Exception]:
    """Celery stores only a class's module and name, so the app's constructor need not run here."""
    module, _, name = class_path.partition(":")
    members = {"__module__": module, "__qualname__": name}
    return type(name.rpartition(".")[2], (Exception,), members)
