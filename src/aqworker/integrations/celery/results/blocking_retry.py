"""Waiting out an outage inside a call of Celery's, which would fail the chord if that raised.

`Outages` cannot do this: it repeats a whole call from the event loop.
"""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from aqworker.integrations.celery.outages import as_result_outage
from aqworker.runtime.outages import OutageLog

T = TypeVar("T")

_PAUSE = 0.5


class BlockingRetry:
    def __init__(self) -> None:
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True

    def until_available(self, send: Callable[[], T], on: type[Exception] = Exception) -> T:
        """Repeat a call for as long as it raises an outage of the class `on`."""
        log = OutageLog()
        while not self._is_closed:
            try:
                return send()
            except on as error:
                if (outage := as_result_outage(error)) is None:
                    raise
                log.report(outage)
            time.sleep(_PAUSE)
        # The worker has stopped, and the next one repeats the answer. If this raised, Celery would
        # delete the chord's results, which that worker needs. So the daemon thread stays here.
        threading.Event().wait()
        raise AssertionError("nothing sets the event")
