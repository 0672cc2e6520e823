"""Each check of the chaos run passes a sound record, and fails one that breaks only its promise."""

import dataclasses
import itertools
from random import Random

import pytest

from benchmarks.chaos import schedule, tasks
from benchmarks.chaos.checks import CHECKS, audit
from benchmarks.chaos.evidence import ANYTHING, Evidence, Orders, Promise, Votes
from benchmarks.chaos.lateness import Spread, lateness
from benchmarks.chaos.strikes import AFTERMATH, Harm, Strike
from benchmarks.chaos.trace import Act, Ending, Note, Run

ids = map(str, itertools.count())


def ran(job, began, ended=None, task="task", worker="a", pid=1, ending=Ending.RETURNED, **labels):
    last_seen = began if ended is None else ended
    return Run(
        next(ids), job, task, worker, pid, began, last_seen=last_seen, ending=ending, **labels
    )


def struck(harm, began, ended=None, fault="fault", **details):
    return Strike(fault, harm, began, began if ended is None else ended, **details)


def sound():
    """A record with a case of every promise."""
    asleep, awake = ran("saga", 1, 2, ending=Ending.SUSPENDED), ran("saga", 5, 6)
    return Evidence(
        promises=[
            Promise("plain", 3, "coroutine", due=0.5),
            Promise("item", -1, "batch item"),
            Promise("ballot", ANYTHING),
        ],
        outcomes={"plain": 3, "item": -1, "ballot": [1, 2, 4], "recital": 3},
        runs=[
            ran("plain", 1),
            ran("item", 1, batch="b"),
            ran("ballot", 1),
            ran("shipment", 1, order=7),
            ran("child", 3, task="part", key="saga/0"),
            asleep,
            awake,
            ran("first", 1, 2, key="k", place=1),
            ran("second", 2, 3, key="k", place=2),
            *(ran(f"capped-{n}", 1, 2, "capped", key="east") for n in range(tasks.PERMITS)),
            *(ran(f"paced-{n}", n / tasks.STARTS_A_SECOND, task="paced") for n in range(100)),
            ran("killed", 100, worker="b", ending=None),
            ran("killed", 102),
            ran("hog", 200, 212),
        ],
        notes=[
            Note(asleep.id, 1.1, Act.RAN_STEP, "charge", 0),
            Note(asleep.id, 1.2, Act.GOT_STEP, "charge", 42),
            Note(awake.id, 5.1, Act.GOT_STEP, "charge", 42),
            Note(awake.id, 5.2, Act.WOKE, "nap", 4),
        ],
        strikes=[
            struck(Harm.ONE_WORKER, 101, worker="b", is_fatal=True),
            struck(Harm.NOTHING, 200, 212, "hold GIL", worker="a"),
        ],
        votes={"ballot": Votes([1, 4], in_doubt=[2, 3])},
        streams={"recital": [0, 1, 2]},
        orders=Orders({7: ["shipment"]}, rolled_back={8}),
    )


def broken(evidence):
    evidence.runs.sort(key=lambda run: run.began)
    return {name for name, verdict in audit(evidence).items() if verdict.breaches}


def adding(*runs):
    return lambda evidence: evidence.runs.extend(runs)


def altering(job, **fields):
    def alter(evidence):
        *_, run = (run for run in evidence.runs if run.job == job)
        for name, value in fields.items():
            setattr(run, name, value)

    return alter


def replaying(act, name, value):
    def note(evidence):
        evidence.notes.append(Note(evidence.notes[-1].run, 5.5, act, name, value))

    return note


def ending(**outcomes):
    return lambda evidence: evidence.outcomes.update(outcomes)


def reading(*items):
    return lambda evidence: evidence.streams.update(recital=[*items])


def starting(count, task, apart=0.0, **labels):
    return adding(*(ran(f"extra-{n}", 50 + n * apart, task=task, **labels) for n in range(count)))


BREACHES = {
    "none_lost": [lambda evidence: evidence.outcomes.pop("plain")],
    "none_wrong": [ending(plain=4), ending(ballot=OSError()), altering("plain", ending=None)],
    "nothing_left": [
        lambda evidence: evidence.leftovers.append("a dead letter"),
        lambda evidence: evidence.casualties.append("a traceback"),
    ],
    "none_early": [altering("plain", began=0.4)],
    "repeats_explained": [adding(ran("plain", 2)), lambda evidence: evidence.strikes.pop(0)],
    "gil_harmless": [adding(ran("hog", 209, worker="c"))],
    "committed_runs": [
        altering("shipment", order=0),
        lambda evidence: evidence.orders.unknown.add("shipment"),
    ],
    "rolled_back_never_runs": [adding(ran("ghost", 1, order=8)), adding(ran("ghost", 1, order=9))],
    "steps_run_once": [replaying(Act.RAN_STEP, "charge", 0)],
    "steps_replay_alike": [replaying(Act.GOT_STEP, "charge", 43)],
    "sleeps_last": [replaying(Act.WOKE, "nap", 5.6)],
    "children_sent_once": [adding(ran("twin", 4, task="part", key="saga/0"))],
    "signals_arrive_once": [
        ending(ballot=votes) for votes in ([1], [4, 1], [1, 1, 4], [1, 2, 2, 4], [1, 4, 5])
    ],
    "streams_whole": [reading(0, 1), reading(0, 1, 1, 2), reading(0, 2, 1)],
    "keys_in_order": [altering("first", place=3)],
    "keys_never_overlap": [altering("second", began=1.9)],
    "concurrency_kept": [adding(ran("extra", 1.5, 3, "capped", key="east"))],
    "rate_kept": [starting(10, "paced"), starting(200, "paced", 0.95 / tasks.STARTS_A_SECOND)],
    "items_handled": [altering("item", batch="")],
    "batches_in_bounds": [starting(tasks.BATCH_SIZE, "negate", batch="b")],
}
IMPLIED = {"gil_harmless": {"repeats_explained"}}


def test_a_sound_record_has_a_case_of_every_promise_and_breaks_none():
    assert broken(evidence := sound()) == set()
    assert [name for name, verdict in audit(evidence).items() if not verdict.cases] == []


@pytest.mark.parametrize("name", CHECKS)
def test_a_broken_promise_fails_its_own_check_and_no_other(name):
    for breach in BREACHES[name]:
        breach(evidence := sound())
        assert broken(evidence) == {name} | IMPLIED.get(name, set())


@pytest.mark.parametrize(
    ("strike", "explains"),
    [
        (struck(Harm.ONE_WORKER, 21, worker="a"), True),
        (struck(Harm.ONE_WORKER, 21, worker="b"), True),
        (struck(Harm.ONE_WORKER, 21, worker="c"), False),
        (struck(Harm.ONE_WORKER, 23, worker="a"), False),
        (struck(Harm.ONE_WORKER, 19, worker="a"), True),
        (struck(Harm.ONE_WORKER, 19 - AFTERMATH, worker="a"), False),
        (struck(Harm.EVERYTHING, 21), True),
        (struck(Harm.ONE_TASK, 21, worker="a", pid=1), True),
        (struck(Harm.ONE_TASK, 21, worker="a", pid=3), False),
        (struck(Harm.WAKES, 21), False),
        (struck(Harm.NOTHING, 21, worker="a"), False),
    ],
)
def test_a_fault_explains_a_repeat_only_if_it_struck_that_worker_at_that_time(strike, explains):
    runs = [ran("job", 20, ending=None), ran("job", 22, worker="b", pid=2)]
    expected = set() if explains else {"repeats_explained"}
    assert broken(Evidence(runs=runs, strikes=[strike])) == expected


def test_a_killed_pool_process_explains_only_the_task_that_it_was_running():
    runs = [ran("finished", 20), ran("running", 20.5, ending=None), ran("running", 22, pid=2)]
    strikes = [struck(Harm.ONE_TASK, 21, worker="a", pid=1)]
    assert broken(Evidence(runs=runs, strikes=strikes)) == set()
    runs.append(ran("finished", 22, pid=2))
    assert broken(Evidence(runs=runs, strikes=strikes)) == {"repeats_explained"}


def test_a_killed_process_of_suspects_explains_all_of_its_coroutines():
    runs = [ran(job, 20, ending=None, on_loop=True) for job in "ab"]
    runs += [ran(job, 22, pid=2) for job in "ab"]
    strikes = [struck(Harm.ONE_TASK, 21, worker="a", pid=1)]
    assert broken(Evidence(runs=runs, strikes=strikes)) == set()


@pytest.mark.parametrize(
    ("is_rabbitmq", "at", "explains"),
    [(True, 15, True), (True, 9, False), (True, 21, False), (False, 15, False)],
)
def test_on_rabbitmq_any_worker_that_is_lost_while_a_job_waits_may_have_copied_it(
    is_rabbitmq, at, explains
):
    evidence = Evidence(is_rabbitmq, [Promise("job", 1, due=10)], {"job": 1})
    evidence.runs = [ran("job", 20), ran("job", 22, worker="b")]
    evidence.strikes = [struck(Harm.ONE_WORKER, at, worker="c")]
    assert broken(evidence) == (set() if explains else {"repeats_explained"})


@pytest.mark.parametrize(
    ("before", "strike"),
    [
        (ran("step", 20, worker="b", root="flow"), struck(Harm.ONE_WORKER, 21, worker="b")),
        (ran("job", 20, root="flow", ending=Ending.SUSPENDED), struck(Harm.WAKES, 21)),
    ],
)
def test_a_fault_of_the_process_that_sent_a_message_explains_two_copies_of_it(before, strike):
    runs = [before, ran("job", 22, root="flow"), ran("job", 23, root="flow")]
    assert broken(Evidence(runs=runs, strikes=[strike])) == set()
    assert broken(Evidence(runs=runs)) == {"repeats_explained"}


def test_retries_replays_and_the_parts_of_a_failed_batch_are_not_repeats():
    runs = [ran("retried", 1, ending=Ending.RAISED), ran("retried", 2, attempt=2)]
    runs += [ran("durable", 1, ending=Ending.SUSPENDED), ran("durable", 2)]
    runs += [ran("item", 1, batch="whole", ending=Ending.RAISED), ran("item", 2, batch="part")]
    assert audit(Evidence(runs=runs))["repeats_explained"].cases == 0


def test_only_a_worker_that_was_frozen_past_its_holds_may_overlap_another():
    runs = [ran("first", 1, 20, key="k", place=1), ran("second", 15, worker="b", key="k", place=2)]
    frozen = struck(Harm.ONE_WORKER, 2, 19, worker="a")
    assert broken(Evidence(runs=runs, strikes=[frozen])) == {"keys_never_overlap"}
    too_long = dataclasses.replace(frozen, outlasts_holds=True)
    assert broken(Evidence(runs=runs, strikes=[too_long])) == set()


def test_a_job_whose_enqueue_raised_has_no_place_in_the_order():
    runs = [ran("second", 1, key="k", place=2), ran("first", 2, key="k", place=1)]
    assert broken(Evidence(runs=runs, unplaced={("k", 1)})) == set()


def test_lateness_counts_from_the_due_time_and_recovery_from_the_fault():
    spreads = lateness(sound())
    assert spreads["Start after due time: coroutine"] == (1, 0.5, 0.5, 0.5)
    assert spreads["Start after due time: end of a sleep"].max == pytest.approx(1.2)
    assert spreads["Recovery: rerun after a kill"] == (1, 1, 1, 1)
    assert Spread.of(range(1, 201)) == (200, 100, 198, 200)


def test_a_seed_deals_every_kind_of_fault_and_each_in_its_own_half():
    known = [schedule.Fault(str(half), None, 20, half) for half in (*schedule.Half, None)]
    known.append(schedule.Fault("rare", None, 1))
    halves = schedule.deal(known, 10, Random(1))
    assert halves == schedule.deal(known, 10, Random(1))
    assert (sum(map(len, halves)), {*halves[0], *halves[1]}) == (10, {*known})
    assert all(fault.half in (None, half) for half in schedule.Half for fault in halves[half])
