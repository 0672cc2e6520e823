"""A message that comes twice, and the prefetch window that counts both deliveries."""

from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aqworker.drivers.broker import RELEASE, Budget, Bury, Outgoing, Replace
from aqworker.worker.reservations import PrefetchWindow
from aqworker.worker.settle.decide import DONE, GIVE_BACK
from aqworker.worker.settle.redeliveries import Redeliveries
from aqworker.worker.settle.verdicts import Divert, Verdict
from tests.worker.facts import IN_A_CHAIN, delivery, message

NEXT = Outgoing(delivery(message()).lane, b"the next turn")
RETRY, BURY = Verdict(Replace((NEXT,))), Verdict(Bury(b"the letter"))
DIVERT = Verdict(DONE.action, follow_up=Divert(message(), NEXT))
BUDGET = 10_000


class Worker:
    """Does with the window and the redeliveries what triage and the settler do."""

    def __init__(self, capacity=100):
        self.window = PrefetchWindow("inline", SimpleNamespace(budget=Budget(BUDGET)))
        self.window.size = 4
        self.redeliveries = Redeliveries(capacity)
        self.running, self.settling = [], []

    def receive(self, sent, stored=False, **fields):
        (reservation,) = self.window.reserve([delivery(sent, **fields)])
        reservation.stored = stored
        if (duplicate := self.redeliveries.arrive(reservation, sent)) is None:
            self.running.append(reservation)
        elif duplicate.verdict is not None:
            self._begin(*duplicate)
        return duplicate

    def judge(self, verdict, at=0):
        self._begin(self.running.pop(at), verdict)

    def settle(self, applied, at=0):
        reservation, verdict = self.settling.pop(at)
        self.window.on_settled(reservation)
        if duplicate := self.redeliveries.close(reservation, verdict, applied):
            self._begin(*duplicate)
        return reservation, verdict

    def _begin(self, reservation, verdict):
        self.window.on_verdict(reservation, verdict.size())
        self.settling.append((reservation, verdict))
        if verdict.action == RELEASE:
            self.redeliveries.on_release(reservation)


@pytest.mark.parametrize(
    ("first", "applied", "stored", "second"),
    [
        (DONE, False, False, DONE),
        (DONE, True, False, DONE),
        (DONE, False, True, None),
        (RETRY, False, True, RETRY),
        (BURY, False, True, BURY),
        (DIVERT, False, False, DIVERT),
        (GIVE_BACK, False, False, None),
    ],
)
def test_a_redelivery_after_the_verdict_takes_it_over(first, applied, stored, second):
    """None means that the delivery is judged anew, which for a stored job asks the store."""
    worker = Worker()
    worker.receive(message(), stored)
    worker.judge(first)
    worker.settle(applied)
    duplicate = worker.receive(message(), stored, crashes=1)
    assert (duplicate and duplicate.verdict) == second


@pytest.mark.parametrize(
    ("first", "applied", "second"),
    [(RETRY, True, DONE), (RETRY, False, RETRY), (BURY, True, DONE), (GIVE_BACK, True, GIVE_BACK)],
)
def test_a_redelivery_during_the_run_waits_for_the_verdict(first, applied, second):
    worker = Worker()
    worker.receive(message())
    assert worker.receive(message(), crashes=1).verdict is None
    assert worker.window.room() == 3
    worker.judge(first)
    worker.settle(applied)
    assert worker.settle(True)[1] == second


def test_a_lost_connection_does_not_count_as_a_crash_of_what_was_given_back():
    worker = Worker()
    worker.receive(message())
    worker.judge(GIVE_BACK)
    worker.settle(False)
    worker.receive(message(), crashes=1)
    assert worker.running[0].delivery.crashes == 0


@pytest.mark.parametrize("applied", [True, False])
@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 1), (1, 2)])
def test_a_message_that_returns_while_it_is_being_given_back_runs(before, after, applied):
    worker = Worker()
    worker.receive(message(), crashes=before)
    worker.judge(GIVE_BACK)
    assert worker.receive(message(), crashes=after) is None
    worker.settle(applied)
    assert [each.delivery.crashes for each in worker.running] == [before]
    assert worker.receive(message(), crashes=after + 1).verdict is None


def test_a_message_that_another_worker_has_started_is_neither_run_nor_retried_here():
    worker = Worker()
    worker.receive(message())
    assert worker.receive(message(), crashes=1, started=True) is None
    assert [each.delivery.started for each in worker.running] == [True, True]

    worker = Worker()
    worker.receive(message())
    worker.judge(RETRY)
    worker.settle(False)
    assert worker.receive(message(), crashes=1, started=True) is None


def test_a_step_that_was_published_twice_runs_once_and_its_next_turn_is_new():
    worker, step = Worker(), message(flows=IN_A_CHAIN)
    worker.receive(step)
    assert worker.receive(step) is not None
    assert worker.receive(message(flows=IN_A_CHAIN, turn=1)) is None


@pytest.mark.parametrize("verdict", [DONE, RETRY])
def test_only_the_latest_verdicts_are_remembered(verdict):
    worker = Worker(capacity=2)
    for id in "abc":
        worker.receive(message(id=id))
        worker.judge(verdict)
        worker.settle(False)
    assert [bool(worker.receive(message(id=id), crashes=1)) for id in "abc"] == [False, True, True]


steps = st.one_of(
    st.tuples(st.just("deliver"), st.sampled_from("ab")),
    st.tuples(st.just("judge"), st.sampled_from([DONE, RETRY, BURY, DIVERT, GIVE_BACK])),
    st.tuples(st.just("settle"), st.booleans()),
)


@settings(max_examples=150)
@given(st.lists(steps, min_size=10, max_size=40))
def test_however_connections_drop_a_message_runs_once_has_one_successor_and_leaks_nothing(script):
    worker, moved = Worker(), set()
    delivered, runs, given_back, settled = Counter(), Counter(), Counter(), Counter()
    id_of = {delivery(message(id=id)).body: id for id in "ab"}

    def settle(applied):
        reservation, verdict = worker.settle(applied)
        id = id_of[reservation.delivery.body]
        settled[id] += 1
        if applied and not verdict.is_conclusive() and verdict.action != RELEASE:
            assert id not in moved, "it has a successor or a dead letter already"
            moved.add(id)

    for step, detail in script:
        if step == "deliver" and detail not in moved:  # the broker has forgotten what was moved
            runs[detail] += not worker.receive(message(id=detail), crashes=delivered[detail])
            delivered[detail] += 1
            assert runs[detail] <= 1 + given_back[detail]
        elif step == "judge" and worker.running:
            given_back[id_of[worker.running[0].delivery.body]] += detail is GIVE_BACK
            worker.judge(detail)
        elif step == "settle" and worker.settling:
            settle(detail)
    while worker.running:
        worker.judge(DONE)
    while worker.settling:
        settle(True)
    assert settled == delivered
    assert (worker.window.room(), worker.window.bytes_left) == (4, BUDGET)
