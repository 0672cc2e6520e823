"""Verdicts, straight from the facts."""

import itertools
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import replace

from aqworker import Limit, Retry
from aqworker.client import lanes
from aqworker.drivers.broker import ACK, RELEASE, Ack, Bury, Delivery, Lane, Outgoing, Replace
from aqworker.drivers.journals import Ownership
from aqworker.errors import TooLargeForServer, UnusableQueue
from aqworker.formats.letters import DeathReason, decode_letter
from aqworker.formats.message import Ending, Foreign, Keys, Undecodable, decode, encode
from aqworker.formats.records import REVOKED, JobState, record_of
from aqworker.worker import suspects
from aqworker.worker.run import outcomes
from aqworker.worker.settle import decide, revise
from aqworker.worker.settle.facts import Arrival, Facts, RunEnd
from aqworker.worker.settle.verdicts import (
    AdvanceWorkflow,
    Divert,
    EndPurged,
    FailWorkflows,
    HoldBack,
    OutlastDelay,
)
from tests.worker import facts
from tests.worker.facts import (
    FAILURE,
    IN_A_CHAIN,
    SETTINGS,
    SUSPENDED,
    delivery,
    message,
    spec,
)

TOO_LARGE, UNUSABLE = TooLargeForServer("too large"), UnusableQueue("unusable")
RETRIED, ONCE = spec(retry=Retry(3)), spec(acks_late=False)
LIMITED = spec(limit=Limit(concurrency=2))
RETURNED, RETRYABLE = outcomes.Returned(Raw(b"42")), outcomes.Raised(FAILURE, retryable=True)
CRASHED, INTERRUPTED = outcomes.Crashed(FAILURE), outcomes.Interrupted()
SLOW_DOWN = outcomes.RetryRequested(FAILURE, 7, is_rate_limited=True)
MANY = settings(max_examples=300)


def told(verdict):
    """Spell a verdict out, in the order in which it is carried out."""
    if verdict is None:
        return "nothing"
    words = [each.record.state for each in verdict.statuses]
    if verdict.follow_up is not None:
        words.append(type(verdict.follow_up).__name__)
    if isinstance(verdict.action, Bury):
        return " ".join([*words, f"bury:{decode_letter(verdict.action.letter)[0].reason}"])
    if isinstance(verdict.action, Replace):
        sent = [f"{each.lane.track}{'+' * bool(each.delay)}" for each in verdict.successors()]
        return " ".join([*words, f"send:{','.join(sent)}", *["ahead"] * verdict.action.ahead])
    if verdict.action == Ack(goes_on=True):
        return " ".join([*words, "step-aside"])
    return " ".join([*words, type(verdict.action).__name__.lower()])


def after_run(outcome, options=RETRIED, sent=None, crashes=0, **more):
    sent = sent or message()
    held = delivery(sent, keyed=bool(sent.keys or options.limit), crashes=crashes)
    return decide.after_run(RunEnd(held, sent, options, outcome, **more), SETTINGS)


def on_arrival(
    options=RETRIED, sent=None, track=lanes.INLINE, crashes=0, started=False, keyed=False, **more
):
    sent = sent or message()
    held = delivery(sent, track, keyed, crashes=crashes, started=started)
    return decide.on_arrival(Arrival(held, sent, options, track, **more), SETTINGS)


def ended(state, failure=None, turn=0):
    return record_of(message(turn=turn), state, failure=failure)


STEP, ORDERED = message(flows=IN_A_CHAIN), message(keys=Keys(ordered_by="order"))
DURABLE, DURABLE_STEP = message(journal=":job"), replace(STEP, journal=":job")
NOT_BEGUN = {"began": False}

AFTER_A_RUN = {
    "success": (after_run(RETURNED), "SUCCESS ack"),
    "success, untracked": (after_run(RETURNED, sent=message(tracked=False)), "ack"),
    "success, revoked meanwhile": (after_run(RETURNED, revoked=True), "SUCCESS ack"),
    "success of a step": (after_run(RETURNED, sent=STEP), "SUCCESS AdvanceWorkflow ack"),
    "error with tries left": (after_run(RETRYABLE), "RETRY send:inline+"),
    "error on the last try": (after_run(RETRYABLE, sent=message(attempt=3)), "FAILURE bury:failed"),
    "error outside the policy": (after_run(outcomes.Raised(FAILURE)), "FAILURE bury:failed"),
    "error, revoked meanwhile": (after_run(RETRYABLE, revoked=True), "REVOKED ack"),
    "last error, revoked": (after_run(RETRYABLE, spec(), revoked=True), "FAILURE bury:failed"),
    "retry of a step": (
        after_run(RETRYABLE, sent=replace(STEP, sent=time.time())),
        "RETRY send:inline+",
    ),
    "retry of an old step": (after_run(RETRYABLE, sent=STEP), "RETRY OutlastDelay send:inline+"),
    "retry of a revoked step": (
        after_run(RETRYABLE, sent=STEP, revoked=True),
        "REVOKED FailWorkflows ack",
    ),
    "retry clears a suspect": (after_run(RETRYABLE, sent=message(deaths=5)), "RETRY send:inline+"),
    "RetryLater": (after_run(outcomes.RetryRequested(FAILURE, 7), spec()), "RETRY send:inline+"),
    "RetryLater on the last try": (
        after_run(outcomes.RetryRequested(FAILURE, 7), sent=message(attempt=3)),
        "FAILURE bury:failed",
    ),
    "RateLimited": (after_run(SLOW_DOWN), "RETRY send:inline+"),
    "RateLimited on the last try": (
        after_run(SLOW_DOWN, sent=message(attempt=3)),
        "RETRY send:inline+",
    ),
    "RateLimited in an order": (after_run(SLOW_DOWN, sent=ORDERED), "RETRY send:inline+"),
    "RateLimited in an old step": (
        after_run(SLOW_DOWN, sent=STEP),
        "RETRY OutlastDelay send:inline+",
    ),
    "RateLimited under a limit": (
        after_run(SLOW_DOWN, LIMITED),
        "RETRY HoldBack send:inline ahead",
    ),
    "RateLimited, revoked meanwhile": (after_run(SLOW_DOWN, revoked=True), "REVOKED ack"),
    "Reject": (after_run(outcomes.Rejected(FAILURE, False)), "FAILURE bury:rejected"),
    "Reject with requeue": (after_run(outcomes.Rejected(FAILURE, True)), "PENDING send:inline"),
    "crash": (after_run(CRASHED), "PENDING send:inline"),
    "crash with a permit": (after_run(CRASHED, LIMITED), "PENDING send:inline"),
    "third crash": (after_run(CRASHED, sent=message(crashes=2)), "FAILURE bury:crashed"),
    "third crash, in company": (
        after_run(outcomes.Crashed(FAILURE, "a", False), sent=message(crashes=2, deaths=2)),
        "PENDING send:suspect",
    ),
    "crash, at most once": (after_run(CRASHED, ONCE, marked=True), "FAILURE bury:crashed"),
    "shutdown": (after_run(INTERRUPTED), "PENDING release"),
    "shutdown before the start": (after_run(INTERRUPTED, **NOT_BEGUN), "release"),
    "shutdown, at most once": (after_run(INTERRUPTED, ONCE, marked=True), "FAILURE bury:crashed"),
    "shutdown between mark and start": (
        after_run(INTERRUPTED, ONCE, marked=True, **NOT_BEGUN),
        "send:inline",
    ),
    "expiry of a retry": (
        after_run(outcomes.Expired(), sent=message(attempt=2), **NOT_BEGUN),
        "REVOKED bury:expired",
    ),
    "expiry of a step that waited for a permit": (
        after_run(outcomes.Expired(), LIMITED, STEP, **NOT_BEGUN),
        "REVOKED FailWorkflows bury:expired",
    ),
    "throttled": (after_run(outcomes.Throttled(2), LIMITED, **NOT_BEGUN), "send:inline+"),
    "revoked while it waits with a permit": (
        after_run(outcomes.Revoked(), LIMITED, **NOT_BEGUN),
        "REVOKED ack",
    ),
    "suspension": (after_run(SUSPENDED, sent=DURABLE), "WAITING Suspend ack"),
    "suspension, untracked": (
        after_run(SUSPENDED, sent=replace(DURABLE, tracked=False)),
        "WAITING Suspend ack",
    ),
    "success, untracked with a journal": (
        after_run(RETURNED, sent=replace(DURABLE, tracked=False)),
        "SUCCESS ack",
    ),
    "suspension with a permit": (after_run(SUSPENDED, LIMITED, DURABLE), "WAITING Suspend ack"),
    "suspension, revoked": (after_run(SUSPENDED, sent=DURABLE, revoked=True), "REVOKED ack"),
    "displaced": (after_run(outcomes.Displaced(False), sent=DURABLE), "send:inline"),
    "displaced, revoked": (
        after_run(outcomes.Displaced(False), sent=DURABLE, revoked=True),
        "REVOKED ack",
    ),
    "superseded": (after_run(outcomes.Displaced(True), sent=DURABLE), "ReadRecord ack"),
    "shutdown with a journal": (after_run(INTERRUPTED, sent=DURABLE), "PENDING release"),
}

ON_ARRIVAL = {
    "ordinary": (on_arrival(), "nothing"),
    "after one death": (on_arrival(crashes=1), "nothing"),
    "after two deaths": (on_arrival(crashes=2), "PENDING send:suspect"),
    "after two deaths, never started": (on_arrival(ONCE, crashes=2), "PENDING send:inline"),
    "a suspect in its lane": (on_arrival(sent=message(deaths=2), track="suspect"), "nothing"),
    "a hopeless suspect": (on_arrival(sent=message(deaths=16)), "FAILURE bury:crashed"),
    "started elsewhere": (on_arrival(ONCE, crashes=1, started=True), "FAILURE bury:crashed"),
    "sent by name to a pool task": (on_arrival(spec(executor="process")), "send:pool"),
    "unknown": (on_arrival(None), "PENDING send:inline+"),
    "unknown for too long": (on_arrival(None, message(deferred=60)), "FAILURE bury:unknown-task"),
    "from a queue that was dropped": (on_arrival(accepted=False), "release"),
    "revoked": (on_arrival(revoked=True), "REVOKED ack"),
    "limited, from the store": (on_arrival(LIMITED, keyed=True), "nothing"),
    "ordered, from the store": (on_arrival(sent=ORDERED, keyed=True), "nothing"),
    "revoked, from the store": (on_arrival(LIMITED, keyed=True, revoked=True), "REVOKED ack"),
    "limited, from the broker": (on_arrival(LIMITED), "Divert ack"),
    "ordered, from the broker": (on_arrival(sent=ORDERED), "Divert ack"),
    "limited, from the broker after a crash": (
        on_arrival(LIMITED, crashes=1),
        "PENDING Divert ack",
    ),
    "limited, from the broker, and revoked": (on_arrival(LIMITED, revoked=True), "REVOKED ack"),
    "limited, from the broker, and started elsewhere": (
        on_arrival(spec(limit=LIMITED.limit, acks_late=False), crashes=1, started=True),
        "FAILURE bury:crashed",
    ),
    "ordered, and unknown": (on_arrival(None, ORDERED, keyed=True), "PENDING send:inline+"),
    "a revoked step": (on_arrival(sent=STEP, revoked=True), "REVOKED FailWorkflows ack"),
    "purged": (on_arrival(purged=True), "EndPurged ack"),
    "purged after its start": (on_arrival(purged=True, record=ended(JobState.STARTED)), "nothing"),
    "a step that succeeded before a crash, revoked since": (
        on_arrival(sent=STEP, crashes=1, revoked=True, record=ended(JobState.SUCCESS)),
        "SUCCESS AdvanceWorkflow ack",
    ),
    "failed before a crash": (
        on_arrival(crashes=1, record=ended(JobState.FAILURE, FAILURE)),
        "FAILURE bury:failed",
    ),
    "detoured": (on_arrival(None, message(bound_for=("mail", "pool"))), "send:pool"),
    "after two deaths, with progress": (
        on_arrival(sent=DURABLE, crashes=2, journaled=1),
        "PENDING send:inline",
    ),
    "failed in a later turn": (
        on_arrival(sent=DURABLE, record=ended(JobState.FAILURE, FAILURE, turn=1)),
        "ack",
    ),
    "woken as it was purged": (
        on_arrival(sent=DURABLE, record=ended(JobState.REVOKED, FAILURE)),
        "ack",
    ),
    "woken by its revocation": (
        on_arrival(sent=DURABLE_STEP, record=ended(JobState.REVOKED, REVOKED)),
        "REVOKED FailWorkflows ack",
    ),
    "lost while it was being suspended": (
        on_arrival(sent=DURABLE, crashes=1, record=ended(JobState.WAITING, turn=1)),
        "nothing",
    ),
    "lost after it was suspended, and woken since": (
        on_arrival(ONCE, DURABLE, crashes=1, started=True, record=ended(JobState.STARTED, turn=1)),
        "ReadRecord ack",
    ),
}


@pytest.mark.parametrize("case", AFTER_A_RUN)
def test_a_run_gets_the_verdict_for_its_outcome(case):
    verdict, expected = AFTER_A_RUN[case]
    assert told(verdict) == expected


@pytest.mark.parametrize("case", ON_ARRIVAL)
def test_a_delivery_runs_or_is_turned_away(case):
    verdict, expected = ON_ARRIVAL[case]
    assert told(verdict) == expected


def test_foreign_bytes_become_a_whole_dead_letter_whose_id_is_logged():
    held = Delivery(Lane("default", "inline"), b"\xff\n?", None)
    verdict = decide.undecodable(held, Undecodable("not ours"))
    header, body = decode_letter(verdict.action.letter)
    assert (header.reason, header.task, body) == (DeathReason.UNDECODABLE, None, held.body)
    assert header.id in verdict.log.text


def next_step(id, queue="default", args=b"[]"):
    return Outgoing(Lane(queue, "inline"), encode(message(id=id, args=Raw(args))))


def followed_up(verdict, found):
    return revise.after_follow_up(delivery(STEP), verdict, found)


def advanced(*found):
    return followed_up(after_run(RETURNED, sent=STEP), found)


def refused(verdict, refusal, **more):
    return revise.after_refusal(Facts(delivery(STEP), STEP), verdict, refusal, **more)


def test_what_advancing_a_workflow_finds_decides_the_action():
    assert told(advanced()) == "ack"
    assert advanced(next_step("a"), next_step("b")).action == Replace(
        (next_step("a"), next_step("b"))
    )
    stuck = followed_up(after_run(RETURNED, sent=STEP), FAILURE)
    assert (told(stuck), stuck.follow_up.failure) == ("FailWorkflows ack", FAILURE)
    assert told(followed_up(stuck, ())) == "ack"


def test_a_verdict_that_is_too_large_gives_way_to_a_smaller_one():
    success, failure = after_run(RETURNED, sent=STEP), after_run(RETRYABLE, spec(), STEP)
    dead = "FAILURE FailWorkflows bury:failed"
    assert told(refused(success, TOO_LARGE, of_statuses=True)) == dead
    lighter = refused(after_run(RETRYABLE, sent=STEP), TOO_LARGE)
    retry = decode(lighter.successors()[0].body)
    assert (retry.attempt, retry.earlier) == (2, ())
    assert told(refused(lighter, TOO_LARGE)) == dead
    assert told(refused(on_arrival(LIMITED, STEP), TOO_LARGE)) == dead
    assert told(refused(advanced(next_step("a"), next_step("b")), TOO_LARGE)) == "FailWorkflows ack"
    brief = refused(failure, TOO_LARGE, of_statuses=True)
    assert (told(brief), brief.follow_up.failure) == (dead, FAILURE.brief())


def test_only_the_successors_for_other_queues_wait_out_an_unusable_one():
    here, there = next_step("a"), next_step("b", "mail")
    verdict = refused(advanced(here, there), UNUSABLE)
    assert told(verdict) == "PENDING send:inline,inline+"
    kept, detour = verdict.successors()
    assert (kept, detour.lane.queue, verdict.statuses[0].record.id) == (here, "default", "b")
    (again,) = on_arrival(sent=decode(detour.body)).successors()
    assert (again.lane, decode(again.body).bound_for) == (there.lane, None)
    assert refused(advanced(here), UNUSABLE) is None


def test_a_diverted_job_is_keyed_from_then_on_and_goes_to_its_own_track():
    verdict = on_arrival(spec(limit=LIMITED.limit, executor="process"))
    (successor,) = verdict.successors()
    assert (decode(successor.body).keys, successor.lane.track) == (Keys(), "pool")
    assert decode(on_arrival(LIMITED, ORDERED).successors()[0].body).keys == ORDERED.keys
    assert told(followed_up(verdict, ())) == "ack"


def test_being_told_to_slow_down_holds_back_the_limit_that_tasks_share():
    shared = Limit(rate="5/s", name="api")
    one, other = (after_run(SLOW_DOWN, spec(name=name, limit=shared)).follow_up for name in "ab")
    assert (one.limit, one.seconds) == (other.limit, 7)
    assert after_run(SLOW_DOWN, LIMITED).follow_up.limit != one.limit
    verdict = after_run(SLOW_DOWN, LIMITED)
    assert followed_up(verdict, ()).action == verdict.action


def test_a_job_that_steps_aside_does_not_end_in_any_worker_but_its_holder():
    assert not followed_up(after_run(SUSPENDED, sent=DURABLE), Ownership.HELD).is_conclusive()


def test_a_suspension_continues_the_attempt_with_a_clean_slate():
    sent = replace(DURABLE, attempt=2, deaths=2, expires=2.0, eta=1.5, ran=1)
    verdict = after_run(SUSPENDED, sent=sent, elapsed=0.5)
    (successor,), (status,) = verdict.successors(), verdict.statuses
    again = decode(successor.body)
    assert (again.attempt, again.turn, again.ran) == (2, 1, 1.5)
    assert (again.deaths, again.expires, again.eta) == (0, None, None)
    assert (successor.lane.track, verdict.is_conclusive()) == ("inline", False)
    assert status.record.waiting_for == SUSPENDED.waiting_for
    assert status.record.step == record_of(again, JobState.STARTED).step
    assert [status.delay, verdict.follow_up.until - time.time()] == pytest.approx([365 * 86400] * 2)
    assert decode(after_run(RETRYABLE, sent=again).successors()[0].body).ran == 0


def test_a_job_that_could_not_be_suspended_goes_on_at_once_unless_it_has_already():
    verdict = after_run(SUSPENDED, sent=DURABLE_STEP)
    assert {each.name: told(followed_up(verdict, each)) for each in Ownership} == {
        "HELD": "step-aside",
        "SUPERSEDED": "ReadRecord ack",
        **dict.fromkeys(["BEHIND", "CONTESTED", "MISSING"], "send:inline"),
    }
    assert told(refused(verdict, TOO_LARGE)) == "FAILURE FailWorkflows bury:failed"


def test_a_superseded_run_finishes_what_the_worker_that_ended_its_job_could_not():
    verdict = after_run(outcomes.Displaced(True), sent=DURABLE_STEP)
    assert told(followed_up(verdict, ended(JobState.SUCCESS))) == "SUCCESS AdvanceWorkflow ack"
    failed = followed_up(verdict, ended(JobState.FAILURE, FAILURE))
    assert told(failed) == "FAILURE FailWorkflows bury:failed"
    assert told(followed_up(verdict, ended(JobState.WAITING))) == "step-aside"


def test_an_interrupted_job_takes_its_new_journal_along():
    verdict = decide.after_run(RunEnd(delivery(message()), DURABLE, RETRIED, INTERRUPTED), SETTINGS)
    assert decode(verdict.successors()[0].body).journal == DURABLE.journal


@pytest.mark.parametrize(("steps", "lanes_taken"), [(100, {"inline"}), (3, {"inline", "suspect"})])
def test_deaths_count_against_a_job_only_once_its_journal_stops_growing(steps, lanes_taken):
    held, tracks, kills = delivery(DURABLE), set(), 0
    while kills < 100:
        tracks.add(track := held.lane.track)
        arrival = Arrival(held, decode(held.body), RETRIED, track, journaled=min(kills, steps))
        if (verdict := decide.on_arrival(arrival, SETTINGS)) is None:
            held, kills = replace(held, crashes=held.crashes + 1), kills + 1
        elif isinstance(verdict.action, Bury):
            break
        else:
            held = Delivery(verdict.successors()[0].lane, verdict.successors()[0].body, None)
    assert (tracks, kills == 100) == (lanes_taken, steps == 100)


def check_that_the_job_goes_on_or_ends(held, sent, verdict):
    """What holds of every verdict."""
    states = [each.record.state for each in verdict.statuses if not each.letter_only]
    ends = any(state.final for state in states)
    goes_on = bool(verdict.successors()) or verdict.action == RELEASE
    if isinstance(verdict.follow_up, EndPurged):  # which writes the final record itself
        assert not goes_on
    elif sent.tracked:
        assert ends != goes_on, "it is acked with a final record or a successor, and never both"
    else:
        assert not states
        assert (
            goes_on
            or verdict.event.kind in ("succeeded", "revoked")
            or type(verdict.action) is Bury
        )
    if isinstance(verdict.action, Bury):
        header, body = decode_letter(verdict.action.letter)
        assert (header.id, header.hidden, body) == (sent.id, sent.hidden, held.body)
    assert JobState.FAILURE not in states or isinstance(verdict.action, Bury)
    if sent.flows and ends:
        wanted = AdvanceWorkflow if JobState.SUCCESS in states else FailWorkflows
        assert isinstance(verdict.follow_up, wanted), "a workflow never hangs on an ended step"
    else:
        assert isinstance(verdict.follow_up, Divert | HoldBack | OutlastDelay | EndPurged | None)
    assert not (verdict.is_conclusive() and goes_on), "only a holder may send a job round again"
    for successor in verdict.successors():
        again = decode(successor.body)
        assert (again.turn, successor.lane.queue) == (sent.turn + 1, held.lane.queue)
        kept = [
            "id",
            "task",
            "args",
            "expires",
            "stamps",
            "priority",
            "limit_key",
            "flows",
            "hidden",
            "tracked",
        ]
        assert [getattr(again, name) for name in kept] == [getattr(sent, name) for name in kept]
        assert again.keys == (sent.keys or (Keys() if type(verdict.follow_up) is Divert else None))


@MANY
@given(facts.run_ends())
def test_after_any_run_the_job_goes_on_or_ends(end):
    verdict = decide.after_run(end, SETTINGS)
    check_that_the_job_goes_on_or_ends(end.delivery, end.message, verdict)
    goes_on = verdict.successors() or verdict.action == RELEASE
    assert not (goes_on and end.revoked)
    if end.marked:
        assert verdict.action != RELEASE, "its mark would make it a dead letter"
    is_lost = isinstance(end.outcome, outcomes.Interrupted | outcomes.Crashed)
    if is_lost and end.began and not end.spec.acks_late:
        assert not goes_on, "it runs at most once"

    holds_back = end.outcome == SLOW_DOWN and bool(end.spec.limit) and not end.revoked
    assert isinstance(verdict.follow_up, HoldBack) == holds_back
    assert goes_on or end.revoked or end.outcome != SLOW_DOWN, "it needs no tries left"

    for successor in verdict.successors():
        again, is_retry = decode(successor.body), verdict.event.kind == "retried"
        assert is_retry <= isinstance(end.outcome, outcomes.Raised | outcomes.RetryRequested)
        cost = is_retry and end.outcome != SLOW_DOWN
        assert again.attempt == end.message.attempt + cost, "only a task's own error costs one"
        assert again.deaths == (0 if is_retry else suspects.deaths(end.delivery, end.message))
        assert verdict.action.ahead == holds_back
        assert not (holds_back and successor.delay), "the store takes no delay with `ahead`"


def test_a_delivery_is_routine_only_if_it_would_run():
    oddities = [
        {},
        {"deaths": 12},
        {"keys": Keys()},
        {"bound_for": ("other", "inline")},
        {"foreign": Foreign("celery", Raw(b"{}"), ending=Ending(True, "Revoked", ""))},
    ]
    pasts = [{}, {"crashes": 12}, {"started": True}]
    routine = []
    for fields, past, limit, track in itertools.product(
        oddities, pasts, [None, Limit(concurrency=2)], lanes.TRACKS
    ):
        sent = facts.message(**fields)
        terms = facts.delivery(sent, track, **past), sent, facts.spec(limit=limit), track
        if decide.is_routine(*terms):
            routine.append(decide.on_arrival(Arrival(*terms), SETTINGS))
    assert routine == [None]


@MANY
@given(facts.arrivals())
def test_on_any_arrival_the_job_runs_goes_on_or_ends(arrival):
    held, sent, record = arrival.delivery, arrival.message, arrival.record
    if (verdict := decide.on_arrival(arrival, SETTINGS)) is None:
        ended = record and record.state.final
        assert not any([ended, arrival.revoked, held.started, not arrival.accepted])
        assert arrival.has_permit or not (sent.keys or arrival.spec.limit)
        is_suspect = suspects.deaths(held, sent) >= suspects.SUSPECT_AFTER
        assert arrival.track == (lanes.SUSPECT if is_suspect else arrival.spec.track)
        return
    check_that_the_job_goes_on_or_ends(held, sent, verdict)
    assert not (arrival.has_permit and isinstance(verdict.follow_up, Divert))
    assert all(decode(each.body).attempt == sent.attempt for each in verdict.successors())
    if record and record.state.final:
        assert {each.record.state for each in verdict.statuses} <= {record.state}


@given(facts.run_ends(), st.lists(st.sampled_from([TOO_LARGE, UNUSABLE]), min_size=1, max_size=3))
def test_however_a_server_refuses_verdicts_run_out_and_no_job_is_dropped(end, refusals):
    """The server refuses the statuses while there are any, and then the action."""
    verdict = decide.after_run(end, SETTINGS)
    for refusal in itertools.islice(itertools.cycle(refusals), 8):
        of_statuses = bool(verdict.statuses)
        instead = revise.after_refusal(end, verdict, refusal, of_statuses)
        if instead is None:
            return
        assert instead.action != ACK or verdict.action == ACK
        if isinstance(instead.action, Bury):
            assert decode_letter(instead.action.letter)[1] == end.delivery.body
        verdict = instead
    pytest.fail("the settler would go round for ever")


@given(facts.specs, st.lists(st.sampled_from([RETRYABLE, CRASHED, "kill"]), min_size=1, max_size=5))
def test_a_job_that_never_succeeds_becomes_a_dead_letter_in_bounded_turns(options, mishaps):
    """Errors, deaths of its pool process and deaths of its worker, in any order and for ever."""
    held, steps = delivery(message()), []
    for mishap in itertools.islice(itertools.cycle(mishaps), 200):
        sent, track = decode(held.body), held.lane.track.partition("-")[0]
        verdict = decide.on_arrival(Arrival(held, sent, options, track), SETTINGS)
        if verdict is None and mishap == "kill":
            held = replace(held, crashes=held.crashes + 1, started=not options.acks_late)
            continue
        verdict = verdict or decide.after_run(RunEnd(held, sent, options, mishap), SETTINGS)
        steps += [each.record.step for each in verdict.statuses]
        if isinstance(verdict.action, Bury):
            assert sent.attempt <= (options.retry.attempts if options.retry else 1)
            assert steps == sorted(steps), "the store would ignore a record with a lower step"
            return
        (successor,) = verdict.successors()
        again = decode(successor.body)
        held = delivery(again, successor.lane.track, keyed=bool(again.keys))
    pytest.fail("it would go round for ever")
