"""Verdicts, straight from the facts."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import replace

from aqworker import Limit, Retry
from aqworker.client import lanes
from aqworker.drivers.broker import ACK, RELEASE, Bury, Delivery, Lane, Outgoing, Replace
from aqworker.errors import TooLargeForServer, UnusableQueue
from aqworker.flow_control.parking import permit_kept_for
from aqworker.formats.message import Undecodable, decode, encode
from aqworker.formats.records import DeathReason, JobState, decode_letter, record_of
from aqworker.worker import suspects
from aqworker.worker.run import outcomes
from aqworker.worker.settle import decide
from aqworker.worker.settle.verdicts import AdvanceWorkflow, EndPurged, FailWorkflows, Park
from tests.worker import facts
from tests.worker.facts import FAILURE, IN_A_CHAIN, PERMIT, SETTINGS, delivery, message, spec

TOO_LARGE, UNUSABLE = TooLargeForServer("too large"), UnusableQueue("unusable")
RETRIED, ONCE = spec(retry=Retry(3)), spec(acks_late=False)
LIMITED = spec(limit=Limit(concurrency=2))
RETURNED, RETRYABLE = outcomes.Returned(Raw(b"42")), outcomes.Raised(FAILURE, retryable=True)
CRASHED, INTERRUPTED = outcomes.Crashed(FAILURE), outcomes.Interrupted()
MANY = settings(max_examples=300)


def told(verdict):
    """Spell a verdict out, in the order in which it is carried out."""
    if verdict is None:
        return "nothing"
    words = ["free"] * len(verdict.frees) + [each.record.state for each in verdict.statuses]
    if verdict.follow_up is not None:
        words.append(type(verdict.follow_up).__name__)
    if isinstance(verdict.action, Bury):
        return " ".join([*words, f"bury:{decode_letter(verdict.action.letter)[0].reason}"])
    if isinstance(verdict.action, Replace):
        sent = [f"{each.lane.track}{'+' * bool(each.delay)}" for each in verdict.successors()]
        return " ".join([*words, f"send:{','.join(sent)}"])
    return " ".join([*words, type(verdict.action).__name__.lower()])


def after_run(outcome, options=RETRIED, sent=None, crashes=0, **more):
    sent = sent or message()
    end = decide.RunEnd(delivery(sent, crashes=crashes), sent, options, outcome, **more)
    return decide.after_run(end, SETTINGS)


def on_arrival(options=RETRIED, sent=None, track=lanes.INLINE, crashes=0, started=False, **more):
    sent = sent or message()
    held = delivery(sent, track, crashes=crashes, started=started)
    return decide.on_arrival(decide.Arrival(held, sent, options, track, **more), SETTINGS)


def ended(state, failure=None):
    return record_of(message(), state, failure=failure)


STEP, WAITED = message(flows=IN_A_CHAIN), message(waited=True)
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
    "retry of a step": (after_run(RETRYABLE, sent=STEP), "RETRY send:inline+"),
    "retry of a revoked step": (
        after_run(RETRYABLE, sent=STEP, revoked=True),
        "REVOKED FailWorkflows ack",
    ),
    "retry clears a suspect": (after_run(RETRYABLE, sent=message(deaths=5)), "RETRY send:inline+"),
    "RetryLater": (after_run(outcomes.RetryRequested(FAILURE, 7), spec()), "RETRY send:inline+"),
    "Reject": (after_run(outcomes.Rejected(FAILURE, False)), "FAILURE bury:rejected"),
    "Reject with requeue": (after_run(outcomes.Rejected(FAILURE, True)), "PENDING send:inline"),
    "crash": (after_run(CRASHED), "PENDING send:inline"),
    "crash with a permit": (after_run(CRASHED, LIMITED, permit=PERMIT), "free PENDING send:inline"),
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
    "expiry of a step that was parked": (
        after_run(outcomes.Expired(), LIMITED, replace(STEP, waited=True), **NOT_BEGUN),
        "free REVOKED FailWorkflows bury:expired",
    ),
    "no permit": (after_run(outcomes.Blocked(2), LIMITED, **NOT_BEGUN), "Park ack"),
    "no permit after a crash": (
        after_run(outcomes.Blocked(2), LIMITED, crashes=1, **NOT_BEGUN),
        "PENDING Park ack",
    ),
    "no permit, and revoked": (
        after_run(outcomes.Blocked(2), LIMITED, revoked=True, **NOT_BEGUN),
        "REVOKED ack",
    ),
    "ahead of its rate": (
        after_run(outcomes.Throttled(2, has_turn=True), LIMITED, permit=PERMIT, **NOT_BEGUN),
        "free send:inline+",
    ),
    "revoked while it waits with a kept permit": (
        after_run(outcomes.Revoked(), LIMITED, WAITED, **NOT_BEGUN),
        "free REVOKED ack",
    ),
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
    "revoked with a kept permit": (on_arrival(sent=WAITED, revoked=True), "free REVOKED ack"),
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


def advanced(*found):
    return decide.after_follow_up(after_run(RETURNED, sent=STEP), found)


def refused(verdict, refusal, **more):
    return decide.after_refusal(decide.Facts(delivery(STEP), STEP), verdict, refusal, **more)


def test_what_advancing_a_workflow_finds_decides_the_action():
    assert told(advanced()) == "ack"
    assert advanced(next_step("a"), next_step("b")).action == Replace(
        (next_step("a"), next_step("b"))
    )
    stuck = decide.after_follow_up(after_run(RETURNED, sent=STEP), FAILURE)
    assert (told(stuck), stuck.follow_up.failure) == ("FailWorkflows ack", FAILURE)
    assert told(decide.after_follow_up(stuck, ())) == "ack"


def test_a_verdict_that_is_too_large_gives_way_to_a_smaller_one():
    success, failure = after_run(RETURNED, sent=STEP), after_run(RETRYABLE, spec(), STEP)
    dead = "FAILURE FailWorkflows bury:failed"
    assert told(refused(success, TOO_LARGE, of_statuses=True)) == dead
    assert told(refused(after_run(RETRYABLE, sent=STEP), TOO_LARGE)) == dead
    assert told(refused(after_run(outcomes.Blocked(2), LIMITED, STEP), TOO_LARGE)) == dead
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


def check_that_the_job_goes_on_or_ends(held, sent, verdict):
    """What holds of every verdict."""
    states = [each.record.state for each in verdict.statuses]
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
        assert isinstance(verdict.follow_up, Park | EndPurged | None)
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

    kept = (
        [permit_kept_for("default", end.message)] if end.message.waited and end.spec.limit else []
    )
    assert set(verdict.frees) == {*filter(None, [end.permit]), *([] if end.began else kept)}

    for successor in verdict.successors():
        again, is_retry = decode(successor.body), verdict.event.kind == "retried"
        assert is_retry <= isinstance(end.outcome, outcomes.Raised | outcomes.RetryRequested)
        assert again.attempt == end.message.attempt + is_retry, "only a task's own error costs one"
        assert again.deaths == (0 if is_retry else suspects.deaths(end.delivery, end.message))
        assert again.waited == (end.outcome in facts.UNDER_A_LIMIT)


@MANY
@given(facts.arrivals())
def test_on_any_arrival_the_job_runs_goes_on_or_ends(arrival):
    held, sent, record = arrival.delivery, arrival.message, arrival.record
    if (verdict := decide.on_arrival(arrival, SETTINGS)) is None:
        ended = record and record.state.final
        assert not any([ended, arrival.revoked, held.started, not arrival.accepted])
        is_suspect = suspects.deaths(held, sent) >= suspects.SUSPECT_AFTER
        assert arrival.track == (lanes.SUSPECT if is_suspect else arrival.spec.track)
        return
    check_that_the_job_goes_on_or_ends(held, sent, verdict)
    assert verdict.frees == ((permit_kept_for("default", sent),) if sent.waited else ())
    assert all(decode(each.body).attempt == sent.attempt for each in verdict.successors())
    if record and record.state.final:
        assert {each.record.state for each in verdict.statuses} <= {record.state}


@given(facts.run_ends(), st.lists(st.sampled_from([TOO_LARGE, UNUSABLE]), min_size=1, max_size=3))
def test_however_a_server_refuses_verdicts_run_out_and_no_job_is_dropped(end, refusals):
    """The server refuses the statuses while there are any, and then the action."""
    verdict = decide.after_run(end, SETTINGS)
    for refusal in itertools.islice(itertools.cycle(refusals), 8):
        of_statuses = bool(verdict.statuses)
        instead = decide.after_refusal(end, verdict, refusal, of_statuses)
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
        verdict = decide.on_arrival(decide.Arrival(held, sent, options, track), SETTINGS)
        if verdict is None and mishap == "kill":
            held = replace(held, crashes=held.crashes + 1, started=not options.acks_late)
            continue
        verdict = verdict or decide.after_run(decide.RunEnd(held, sent, options, mishap), SETTINGS)
        steps += [each.record.step for each in verdict.statuses]
        if isinstance(verdict.action, Bury):
            assert sent.attempt <= (options.retry.attempts if options.retry else 1)
            assert steps == sorted(steps), "the store would ignore a record with a lower step"
            return
        (successor,) = verdict.successors()
        held = Delivery(successor.lane, successor.body, None)
    pytest.fail("it would go round for ever")
