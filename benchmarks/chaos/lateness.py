"""How late things were. These are measured, and fail no run, since they depend on the machine."""

import math
from collections import defaultdict
from typing import NamedTuple

from benchmarks.chaos.strikes import Harm
from benchmarks.chaos.trace import Act


class Spread(NamedTuple):
    count: int
    p50: float
    p99: float
    max: float

    @classmethod
    def of(cls, seconds):
        ranked = sorted(seconds)
        ranks = (math.ceil(share * len(ranked)) - 1 for share in (0.5, 0.99, 1))
        return cls(len(ranked), *(ranked[rank] for rank in ranks))


def lateness(evidence):
    samples = defaultdict(list)
    for source in (_starts, _wakes, _reruns, _recoveries):
        for name, seconds in source(evidence):
            samples[name].append(seconds)
    return {name: Spread.of(samples[name]) for name in sorted(samples, reverse=True)}


def _starts(evidence):
    for promise in evidence.promises:
        if promise.due is not None and (runs := evidence.runs_of.get(promise.id)):
            yield f"Start after due time: {promise.kind}", runs[0].began - promise.due
            yield "Start after due time: all jobs", runs[0].began - promise.due


def _wakes(evidence):
    for noted in evidence.notes_of.values():
        if wakes := [note.at - note.value for _, note in noted if note.act is Act.WOKE]:
            yield "Start after due time: end of a sleep", min(wakes)


def _reruns(evidence):
    """From the start of the fault that interrupted a task, until the task started again."""
    for earlier, later in evidence.excuses.repeats():
        strikes = evidence.excuses.of_run(earlier, later.began)
        if any(each.harm is Harm.EVERYTHING for each in strikes):
            cause = "a server's fault"
        elif any(each.is_fatal for each in strikes):
            cause, strikes = "a kill", [each for each in strikes if each.is_fatal]
        else:
            cause = "a frozen or cut-off worker"
        if strikes:
            began = max(earlier.began, min(each.began for each in strikes))
            yield f"Recovery: rerun after {cause}", later.began - began


def _recoveries(evidence):
    for strike in evidence.strikes:
        cause = "a server's fault" if strike.harm is Harm.EVERYTHING else "any other fault"
        yield f"Recovery: new task after {cause}", strike.recovery
