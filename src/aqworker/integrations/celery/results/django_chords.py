"""Joining a chord whose results are in Django's database. All of this blocks.

django-celery-results keeps only the number of members that are left, and deletes that counter
before it sends the body. So a member that it counts twice, or a crash, stalls the chord for ever.
Here the counter is claimed first, and deleted last. A lock would not do: the body may be a chord
too, whose own counter must be committed before its members end.
"""

import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

_CLAIMED = 2**30
"""A counter above this is claimed. Members go on counting it down, and never reach its end."""
_CLAIM_TIME = 5
"""The seconds for which a claim is respected."""


def count(backend: Any, group: str, body: Any, is_repeat: bool) -> None:
    """Count a member whose result is stored."""
    from django.db.models import F

    counter = _counter_of(group)
    if not is_repeat and counter.filter(count__gt=1).update(count=F("count") - 1):
        return
    if (found := counter.first()) is None or not _claim(counter):
        return
    members = found.group_result(backend.app)
    if members.ready():
        _library().trigger_callback(backend.app, body, members)
    else:  # the number cannot be trusted now, so `celery.chord_unlock` watches the members
        backend.fallback_chord_unlock(members, body)
    counter.delete()


def repeatable_start(backend: Any) -> Callable[..., None]:
    """Return an `apply_chord` that is idempotent. The library's fails for a step sent twice."""
    start = backend.apply_chord

    def apply_chord(header: tuple[str, Any], body: Any, **options: Any) -> None:
        if _counter_of(group := header[0]).exists():
            count(backend, group, body, is_repeat=True)
        else:
            start(header, body, **options)

    return apply_chord


def _claim(counter: Any) -> bool:
    """Return False if another worker has sent the body meanwhile."""
    if counter.filter(count__lt=_CLAIMED).update(count=_CLAIMED + _CLAIMED // 2):
        return True
    seen, since = None, 0.0
    while (now := counter.values_list("count", flat=True).first()) is not None:
        if now != seen:
            seen, since = now, time.monotonic()
        is_abandoned = time.monotonic() - since > _CLAIM_TIME
        if is_abandoned and counter.filter(count=now).update(count=now + 1):  # only one succeeds
            return True
        time.sleep(0.05)
    return False


def _counter_of(group: str) -> Any:
    from django.db import router

    model = _library().ChordCounter
    return model.objects.using(router.db_for_write(model)).filter(group_id=group)


def _library() -> Any:
    return import_module("django_celery_results.backends.database")
