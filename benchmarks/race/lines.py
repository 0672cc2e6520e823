"""The trials, and the lines of the table that are drawn from them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.race import turns
from benchmarks.race.contenders import (
    AQWORKER,
    AQWORKER_ON_POSTGRES,
    BARE,
    BARE_ON_POSTGRES,
    DRAMATIQ,
    ON_DISTANT_REDIS,
    ON_RABBITMQ,
    ON_REDIS,
    PGQUEUER,
    PREFORK,
    PROCRASTINATE,
    SAQ,
    TASKIQ,
)


class Trial(NamedTuple):
    broker: str
    run: Callable
    contenders: tuple
    """One that is listed several times has as many turns in each round."""

    def narrowed(self, names, scale):
        chosen = (
            each for each in self.contenders if each.name in ("aqworker", *(names or [each.name]))
        )
        return self._replace(contenders=tuple(each.scaled(scale) for each in chosen))


def _idle(contender, url):
    """Keeping results is aqworker's default, and keeping none is the peers' best."""
    return turns.idle(contender, url, results=contender.name == "aqworker")


_EVERYONE = (AQWORKER, *ON_REDIS, BARE)
_WITH_RESULTS = tuple(
    each if each in (AQWORKER, DRAMATIQ, TASKIQ, BARE) else each.scaled(0.5) for each in _EVERYONE
)
"""This trial judges only the drain, and the slower peers take long over it."""
_QUICK_TO_START = (AQWORKER, TASKIQ, SAQ, BARE)
"""A tail of latency needs more turns, to see past the machine's own noise."""
_TWO_PROCESSES = AQWORKER.with_options("-c 2")
_ON_POSTGRES = (AQWORKER_ON_POSTGRES, PGQUEUER, PROCRASTINATE, BARE_ON_POSTGRES)
_KEEPING = (AQWORKER_ON_POSTGRES._replace(scale=20), BARE_ON_POSTGRES._replace(scale=60))
_IN_BATCHES = (*_KEEPING, PGQUEUER._replace(scale=20))
TRIALS = {
    "plain": Trial("redis", turns.throughput, _EVERYONE),
    "results": Trial("redis", partial(turns.throughput, results=True), _WITH_RESULTS),
    "distant": Trial("redis", turns.distant, (AQWORKER, *ON_DISTANT_REDIS, BARE)),
    "idle": Trial("redis", _idle, _EVERYONE + 2 * _QUICK_TO_START),
    "amqp": Trial(
        "amqp",
        turns.throughput,
        (AQWORKER._replace(scale=5), *ON_RABBITMQ, BARE._replace(scale=5)),
    ),
    "replies": Trial("amqp", turns.enqueueing, (AQWORKER,)),
    "pool": Trial("redis", turns.pooled, (_TWO_PROCESSES, PREFORK, BARE.scaled(2))),
    "distant-pool": Trial(
        "redis",
        partial(turns.distant, work="pooled", tasks=4000),
        (_TWO_PROCESSES, PREFORK.scaled(0.1), BARE.scaled(2)),
    ),
    "cpu": Trial("redis", turns.burning, (_TWO_PROCESSES, BARE)),
    "naps": Trial(
        "redis",
        turns.napping,
        (AQWORKER.with_options("--coroutines 5000"), BARE.with_options(5000)),
    ),
    # Neither peer on PostgreSQL can keep results, so `results` changes only the others' turns.
    "pg-plain": Trial("postgres", turns.backlog, (*_IN_BATCHES, PROCRASTINATE)),
    "pg-results": Trial("postgres", partial(turns.backlog, results=True), _KEEPING),
    "pg-enqueue": Trial(
        "postgres", partial(turns.throughput, results=True, tasks=7500), _ON_POSTGRES
    ),
    "pg-idle": Trial("postgres", _idle, _ON_POSTGRES),
    # procrastinate would take over four minutes a turn, even if it did not slow down.
    "pg-snapshot": Trial("postgres", turns.behind_a_snapshot, _IN_BATCHES),
}


class Line(NamedTuple):
    label: str
    trial: str
    figure: str
    target: float
    """0 for a line that is only reported."""
    unit: str = "/s"
    """For any unit but a rate, less is better."""
    rival: str | float | None = None
    """A contender's name or an ideal figure. Without either, the best peer."""
    our_trial: str | None = None
    """aqworker keeps results by default, and that costs it a record or a mailbox each time."""


LINES = [
    Line("Redis: drain, no results", "plain", "rate", 13),
    Line("Redis: drain, with results", "results", "rate", 13),
    Line("Redis: enqueue, 100 callers", "plain", "hundred", 7, our_trial="results"),
    Line("Redis, 2 ms away: drain, no results", "distant", "rate", 12),
    Line("Redis: enqueue, one caller", "plain", "one", 1, our_trial="results"),
    Line("Redis: enqueue to start, p50", "idle", "p50", 1, "ms"),
    Line("Redis: enqueue to start, p99", "idle", "p99", 1, "ms"),
    Line("RabbitMQ: drain", "amqp", "rate", 2.3),
    Line("RabbitMQ: enqueue, 100 callers", "amqp", "hundred", 1.3, our_trial="replies"),
    Line("PostgreSQL: drain, no results", "pg-plain", "rate", 1.5),
    Line(
        "PostgreSQL: drain, only aqworker with results",
        "pg-plain",
        "rate",
        1.5,
        our_trial="pg-results",
    ),
    Line("PostgreSQL: enqueue, 100 callers", "pg-enqueue", "hundred", 8),
    Line("PostgreSQL: enqueue, one caller", "pg-enqueue", "one", 1),
    Line("PostgreSQL: enqueue to start, p50", "pg-idle", "p50", 0, "ms"),
    Line("PostgreSQL, old snapshot: drain", "pg-snapshot", "rate", 0),
    Line("PostgreSQL, old snapshot: slowdown", "pg-snapshot", "slowdown", 2 / 3, "times", rival=1),
    Line("No-ops in two pool processes", "pool", "rate", 12),
    Line("No-ops in two pool processes, 2 ms away", "distant-pool", "rate", 30),
    Line("50 ms of CPU on two processes", "cpu", "rate", 0.95, rival="bare"),
    Line("5,000 coroutines that sleep 1 s", "naps", "rate", 0.95, rival=5000),
    Line("Idle worker: memory", "idle", "memory", 0, "MB", rival="celery"),
    Line("Time to the first task", "idle", "first", 0, "ms", rival="celery"),
]
