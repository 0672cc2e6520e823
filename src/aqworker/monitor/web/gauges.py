"""The gauges in the dashboard's /metrics."""

from collections import Counter

from prometheus_client.metrics_core import Metric

from aqworker.formats import metrics
from aqworker.monitor.backlogs import CAUSES, Backlog
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.workers import STATUSES


def gauges(monitor: Monitor) -> list[Metric]:
    up = monitor.problem is None
    workers = {
        node.name: (node.overview["slots"], node.overview["stats"]["loop_lag"])
        for node in monitor.workers.nodes()
        if node.answers and node.overview and up
    }
    depths = [
        ([queue, state], count)
        for queue, stats in monitor.queues.stats.items()
        for state in ("ready", "unacked", "delayed", "waiting", "dead")
        if (count := getattr(stats, state)) is not None and up
    ]
    pauses = {
        queue: stats.paused
        for queue, stats in monitor.queues.stats.items()
        if stats.paused is not None and up
    }
    staged = {
        queue: (stats.outbox, stats.outbox_age or 0)
        for queue, stats in monitor.queues.stats.items()
        if stats.outbox is not None and up
    }
    backlogs = monitor.queues.backlogs if up else {}
    statuses = Counter(node.status for node in monitor.workers.nodes())
    by_status = [([str(status)], statuses[status]) for status in STATUSES if up]
    return [
        metrics.gauge("broker_up", "Whether the broker answers.", [], [([], up)]),
        metrics.gauge("workers", "Workers that answer.", [], [([], len(workers))]),
        metrics.gauge("workers_by_status", "Workers in each status.", ["status"], by_status),
        metrics.gauge("queue_depth", "Tasks in a queue.", ["queue", "state"], depths),
        *_backlog_gauges(backlogs),
        metrics.pause_gauge(pauses),
        *(metrics.outbox_gauges(staged) if monitor.app.conf.outbox else ()),
        *metrics.worker_gauges(workers),
    ]


def _backlog_gauges(backlogs: dict[str, Backlog]) -> list[Metric]:
    sizes = [([queue], each.backlog) for queue, each in backlogs.items()]
    held_back = [
        ([queue, cause], each.held_back.get(cause, 0))
        for queue, each in backlogs.items()
        for cause in CAUSES
    ]
    ages = [
        ([queue], age) for queue, each in backlogs.items() if (age := each.oldest_age) is not None
    ]
    return [
        metrics.gauge(
            "queue_backlog", "Tasks that are due and have not started.", ["queue"], sizes
        ),
        metrics.gauge(
            "queue_held_back",
            "Those of the backlog that a cause holds back.",
            ["queue", "cause"],
            held_back,
        ),
        metrics.gauge(
            "queue_oldest_age_seconds",
            "The longest that a task of the backlog has been due.",
            ["queue"],
            ages,
        ),
    ]
