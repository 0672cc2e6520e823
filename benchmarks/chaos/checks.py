"""One check for each promise in the manual. A check does no I/O.

It yields once for each case that it looks at: None if the promise was kept, and otherwise what
went wrong. Its docstring is the promise.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from benchmarks.chaos import tasks
from benchmarks.chaos.evidence import ANYTHING, grouped
from benchmarks.chaos.trace import Act, Ending

CLOCK_GRAIN = 0.005
"""Servers keep times in whole milliseconds."""
RATE_SLACK = 0.25
"""The seconds by which a busy machine may put off a task's first line after its start."""

CHECKS = {}


class Verdict(NamedTuple):
    promise: str
    cases: int
    breaches: list[str]


def audit(evidence, names=CHECKS):
    verdicts = {}
    for name in names:
        cases = list(CHECKS[name](evidence))
        verdicts[name] = Verdict(CHECKS[name].__doc__, len(cases), [*filter(None, cases)])
    return verdicts


def check(function):
    CHECKS[function.__name__] = function
    return function


# Delivery


@check
def none_lost(evidence):
    """Every accepted job ends."""
    for promise in evidence.promises:
        yield None if promise.id in evidence.outcomes else f"{promise} never ended"


@check
def none_wrong(evidence):
    """A job that ends has run, and has the right result."""
    for id, expected, *_ in evidence.promises:
        if id not in evidence.outcomes:
            continue
        outcome = evidence.outcomes[id]
        if isinstance(outcome, Exception) or expected not in (ANYTHING, outcome):
            yield f"{id} came to {outcome!r}, not {expected!r}"
        else:
            ran = any(run.ending is Ending.RETURNED for run in evidence.runs_of.get(id, ()))
            yield None if ran else f"{id} has a result, but no run of it returned"


@check
def nothing_left(evidence):
    """Work goes on after each fault, the queues drain, and no dead letter or crash is left."""
    yield from [*evidence.leftovers, *evidence.casualties] or [None]


@check
def none_early(evidence):
    """No job starts before its countdown has passed, or before its transaction commits."""
    for promise in evidence.promises:
        if promise.due is not None and (runs := evidence.runs_of.get(promise.id)):
            early = promise.due - runs[0].began
            yield f"{runs[0]} began {early:.3f} s early" if early > CLOCK_GRAIN else None


@check
def repeats_explained(evidence):
    """A task runs a second time only after a fault that could have taken it from its worker."""
    for earlier, later in evidence.excuses.repeats():
        explained = evidence.excuses.explain(earlier, later)
        yield None if explained else f"no fault explains that {later} followed {earlier}"


@check
def gil_harmless(evidence):
    """A task whose worker holds the GIL, and has no other fault, does not run again."""
    excuses = evidence.excuses
    followers = {earlier.id: later for earlier, later in excuses.repeats()}
    holds = grouped((s for s in evidence.strikes if s.fault == "hold GIL"), lambda s: s.worker)
    for run in evidence.runs:
        if any(
            run.began <= s.ended and s.began <= run.last_seen for s in holds.get(run.worker, ())
        ):
            if (later := followers.get(run.id)) and not excuses.explain(run, later):
                yield f"{later} followed {run}, whose worker only held the GIL"
            elif not excuses.of_run(run, run.last_seen):
                yield None


# Transactions


@check
def committed_runs(evidence):
    """The task of a committed transaction runs, and its job never reads as UNKNOWN."""
    shipped = {run.order for run in evidence.runs}
    for order, jobs in evidence.orders.committed.items():
        if order not in shipped:
            yield f"order {order} committed, and its task never ran"
        else:
            unknown = evidence.orders.unknown.intersection(jobs)
            yield f"{unknown} read as UNKNOWN after order {order} committed" if unknown else None


@check
def rolled_back_never_runs(evidence):
    """The task of a transaction that did not commit never runs."""
    shipped = {run.order for run in evidence.runs if run.order}
    for order in evidence.orders.rolled_back | (shipped - evidence.orders.committed.keys()):
        yield f"order {order} did not commit, and its task ran" if order in shipped else None


# Durable tasks


def _steps(evidence):
    for (job, name), noted in evidence.notes_of.items():
        if got := [note for _, note in noted if note.act is Act.GOT_STEP]:
            ran = [run for run, note in noted if note.act is Act.RAN_STEP]
            yield f"step {name!r} of {job}", ran, got


@check
def steps_run_once(evidence):
    """Once a step is stored, no later run of its job runs that step."""
    for step, ran, got in _steps(evidence):
        stored = min(note.at for note in got)
        again = [run for run in ran if run.began > stored]
        yield f"{step} was stored at {stored}, and {again[0]} ran it" if again else None


@check
def steps_replay_alike(evidence):
    """A step gives every run of its job the same value."""
    for step, _, got in _steps(evidence):
        values = {note.value for note in got}
        yield f"{step} gave {values}" if len(values) > 1 else None


@check
def sleeps_last(evidence):
    """No sleep ends early."""
    for note in evidence.notes:
        if note.act is Act.WOKE:
            early = note.value - note.at
            yield f"{note} is {early:.3f} s early" if early > CLOCK_GRAIN else None


@check
def children_sent_once(evidence):
    """The work of a `run` is one set of jobs, however often its parent is replayed."""
    children = grouped((run for run in evidence.runs if run.task == "part"), lambda run: run.key)
    for name, runs in children.items():
        jobs = {run.job for run in runs}
        yield f"{name} ran as the jobs {jobs}" if len(jobs) > 1 else None


@check
def signals_arrive_once(evidence):
    """Each stored signal goes to one wait, in the order sent."""
    for id, votes in evidence.votes.items():
        if isinstance(got := evidence.outcomes.get(id), list):
            certain = [vote for vote in got if vote not in votes.in_doubt]
            is_right = certain == votes.stored and len(set(got)) == len(got)
            yield None if is_right else f"{id} was sent {votes}, and got {got}"


@check
def streams_whole(evidence):
    """A stream's reader gets each item once, in order."""
    for id, items in evidence.streams.items():
        if isinstance(count := evidence.outcomes.get(id), int):
            yield None if items == [*range(count)] else f"{id} emitted {count} items: {items}"


# Order and limits


def _held(evidence, runs):
    """Leave out the runs of a worker that was frozen for too long, as the manual does."""
    frozen = grouped((s for s in evidence.strikes if s.outlasts_holds), lambda s: s.worker)
    return [
        run
        for run in runs
        if not any(
            s.began <= run.last_seen and run.began <= s.ended + 1
            for s in frozen.get(run.worker, ())
        )
    ]


def _by_key(evidence, is_wanted):
    return grouped(_held(evidence, filter(is_wanted, evidence.runs)), lambda run: run.key).values()


def _at_most(most, runs):
    running = []
    for run in runs:
        running = [each for each in running if each.last_seen > run.began]
        yield f"{run} began beside {running}" if len(running) >= most else None
        running.append(run)


@check
def keys_in_order(evidence):
    """Jobs with one `ordered_by` key start in the order in which they were enqueued."""
    for runs in _by_key(evidence, lambda run: run.place):
        placed = [run for run in runs if (run.key, run.place) not in evidence.unplaced]
        for before, run in pairwise(placed):
            yield f"{run} began after {before}" if run.place < before.place else None


@check
def keys_never_overlap(evidence):
    """Jobs with one `ordered_by` key run one at a time."""
    for runs in _by_key(evidence, lambda run: run.place):
        yield from _at_most(1, runs)


@check
def concurrency_kept(evidence):
    """No more jobs run at once than a `Limit` allows for their `limit_key`."""
    for runs in _by_key(evidence, lambda run: run.task == "capped"):
        yield from _at_most(tasks.PERMITS, runs)


@check
def rate_kept(evidence):
    """Over any stretch of time, no more jobs start than a `Limit`'s rate allows."""
    turn = -math.inf
    for run in evidence.runs:
        if run.task == "paced":
            if (early := turn - run.began) > RATE_SLACK:
                yield f"{run} began {early:.3f} s before its turn"
            else:
                turn = max(turn, run.began) + 1 / tasks.STARTS_A_SECOND
                yield None


# Batches


@check
def items_handled(evidence):
    """Every accepted item is in a batch that returns."""
    for promise in evidence.promises:
        if promise.kind == "batch item":
            runs = evidence.runs_of.get(promise.id, ())
            handled = any(run.batch and run.ending is Ending.RETURNED for run in runs)
            yield None if handled else f"{promise.id} was in no batch that returned"


@check
def batches_in_bounds(evidence):
    """A batch has at most `size` items, and no job twice."""
    for runs in grouped((run for run in evidence.runs if run.batch), lambda r: r.batch).values():
        jobs = [run.job for run in runs]
        fits = len(set(jobs)) == len(jobs) <= tasks.BATCH_SIZE
        yield None if fits else f"one batch had the {len(jobs)} jobs {jobs}"
