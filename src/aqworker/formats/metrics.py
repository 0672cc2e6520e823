"""The Prometheus metrics that a worker and the dashboard have in common."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from prometheus_client import Counter, Histogram, generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # which every Prometheus reads
MAX_TASK_NAMES = 1000

_OUTCOMES = ("succeeded", "failed", "retried", "rejected", "revoked")
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)


class TaskMetrics(NamedTuple):
    """One task's metrics. All start at zero, so that Prometheus sees a first failure as a rise."""

    outcomes: dict[str, Counter]
    runtime: Histogram
    wait: Histogram

    def count_start(self, waited: float | None) -> None:
        if waited is not None:
            self.wait.observe(waited)

    def count_end(self, outcome: str, runtime: float | None) -> None:
        if outcome in self.outcomes:
            self.outcomes[outcome].inc()
            if runtime is not None:
                self.runtime.observe(runtime)


class Metrics(Collector):
    """`gauges` is called at each scrape."""

    def __init__(self, gauges: Callable[[], Iterable[Metric]]) -> None:
        self._gauges = gauges
        self._tasks: dict[str, TaskMetrics] = {}
        self._outcomes = Counter(
            "aqworker_tasks", "Attempts that have ended.", ["task", "outcome"], registry=None
        )
        self._runtime = _histogram("runtime", "How long attempts ran.")
        self._wait = _histogram("queue_wait", "How long attempts waited after they were due.")

    def of(self, task: str) -> TaskMetrics:
        if task not in self._tasks and len(self._tasks) >= MAX_TASK_NAMES:
            task = "(other)"
        if task not in self._tasks:
            outcomes = {each: self._outcomes.labels(task, each) for each in _OUTCOMES}
            self._tasks[task] = TaskMetrics(
                outcomes, self._runtime.labels(task), self._wait.labels(task)
            )
        return self._tasks[task]

    def collect(self) -> Iterable[Metric]:
        yield from self._gauges()
        for metric in (self._outcomes, self._runtime, self._wait):
            for family in metric.collect():  # the library's switch for this is process-wide
                family.samples = [s for s in family.samples if not s.name.endswith("_created")]
                yield family

    def render(self) -> bytes:
        return generate_latest(self)


def _histogram(name: str, text: str) -> Histogram:
    return Histogram(
        f"aqworker_task_{name}_seconds", text, ["task"], registry=None, buckets=_SECONDS
    )


def gauge(
    name: str, text: str, labels: list[str], samples: Iterable[tuple[list[str], float]]
) -> Metric:
    family = GaugeMetricFamily(f"aqworker_{name}", text, labels=labels)
    for values, value in samples:
        family.add_metric(values, value)
    return family


def worker_gauges(workers: dict[str, tuple[dict[str, list[int]], float]]) -> list[Metric]:
    """`workers` maps each name to its `[busy, total]` slots by kind, and its loop's lag."""
    slots = [
        ([node, kind], counts[0], counts[1])
        for node, (kinds, _) in workers.items()
        for kind, counts in kinds.items()
    ]
    lags = [([node], lag) for node, (_, lag) in workers.items()]
    by_kind = ["worker", "kind"]
    return [
        gauge("slots_busy", "Slots in use.", by_kind, [(at, busy) for at, busy, _ in slots]),
        gauge("slots", "Tasks that can run at once.", by_kind, [(at, n) for at, _, n in slots]),
        gauge("loop_lag_seconds", "How late the event loop is.", ["worker"], lags),
    ]


def pause_gauge(queues: Mapping[str, bool]) -> Metric:
    samples = [([queue], paused) for queue, paused in queues.items()]
    return gauge("queue_paused", "Whether a queue is paused.", ["queue"], samples)


def outbox_gauges(queues: Mapping[str, tuple[int, float]]) -> list[Metric]:
    """`queues` maps each name to its tasks in the outbox, and the age of the oldest."""
    depths = [([queue], depth) for queue, (depth, _) in queues.items()]
    ages = [([queue], age) for queue, (_, age) in queues.items()]
    return [
        gauge("outbox_depth", "Committed tasks that wait to be relayed.", ["queue"], depths),
        gauge("outbox_age_seconds", "The age of the oldest task in the outbox.", ["queue"], ages),
    ]
