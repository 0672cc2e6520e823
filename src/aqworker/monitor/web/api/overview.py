"""The figures that every page shows, and the charts of the overview."""

import heapq
import time
from collections import Counter

from starlette.routing import Route

from aqworker.monitor.monitor import Monitor
from aqworker.monitor.web.api.queues import POINTS, Span, backlog_line, describe_queues
from aqworker.monitor.web.api.routing import Nothing, route

_CHARTED = 5


class OverviewApi:
    def __init__(self, monitor: Monitor, read_only: bool) -> None:
        self._monitor = monitor
        self._app = monitor.app
        self._read_only = read_only

    def routes(self) -> list[Route]:
        return [
            route("GET", "status", Nothing, self._status),
            route("GET", "history", Span, self._history),
        ]

    async def _status(self, _: Nothing) -> object:
        monitor = self._monitor
        nodes = monitor.workers.nodes()
        online = [node.overview for node in nodes if node.answers and node.overview]
        return {
            "app": self._app.name,
            "broker": str(self._app.conf.broker),
            "problem": monitor.problem and str(monitor.problem),
            "read_only": self._read_only,
            "now": time.time(),
            "dropped": monitor.dropped,
            "workers": len(online),
            "workers_by_status": Counter(node.status for node in nodes),
            "running": sum(each["running"] for each in online),
            "recent": monitor.rates.last(time.time(), 10),
            "queues": describe_queues(monitor),
            "queues_caveat": self._app.backend().broker.queues_caveat,
        }

    async def _history(self, span: Span) -> object:
        past = self._monitor.rates
        return {
            "points": past.points(time.time(), span.seconds // POINTS, POINTS),
            "tasks": [
                {
                    "name": name,
                    "succeeded": counts.succeeded,
                    "failed": counts.failed,
                    "retried": counts.retried,
                    "median": counts.runtime(0.5),
                    "p95": counts.runtime(0.95),
                }
                for name, counts in sorted(past.by_task.items())
            ],
            "tasks_cut": past.is_cut,
            "backlogs": self._backlogs(span),
        }

    def _backlogs(self, span: Span) -> list[object]:
        """Chart the queues that have grown the most, and then the deepest."""
        since, histories = time.time() - span.seconds, self._monitor.queues.histories
        ranks = {name: (each.growth(since), each.peak(since)) for name, each in histories.items()}
        charted = sorted(heapq.nlargest(_CHARTED, ranks, key=ranks.__getitem__))
        return [
            {"name": name, "line": backlog_line(histories[name], span, POINTS)} for name in charted
        ]
