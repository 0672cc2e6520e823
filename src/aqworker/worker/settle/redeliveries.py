"""Recognising a message that comes to this worker a second time. Nothing here does I/O.

When a connection drops or a lease lapses, the broker redelivers what the worker may still be
running, or has finished and could not settle. Such a duplicate is not run. It takes the verdict of
the first delivery instead. The exception is a message that another worker has marked as started
meanwhile, which this worker must neither run nor send round again.

A message that is being given back may return before the broker has confirmed that. It is then no
duplicate: if it took the first delivery's verdict, it could go round for ever.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import NamedTuple

from msgspec.structs import replace

from aqworker.drivers.broker import Release
from aqworker.formats.message import Message
from aqworker.worker.reservations import Reservation
from aqworker.worker.settle.decide import DONE
from aqworker.worker.settle.verdicts import Verdict

_MAX_UNAPPLIED_BYTES = 32 * 2**20


class Duplicate(NamedTuple):
    reservation: Reservation
    verdict: Verdict | None
    """None while the first delivery is unsettled. `close` then returns the duplicate again."""


class _Unapplied(NamedTuple):
    """A verdict that took no effect, because the worker had lost the delivery."""

    verdict: Verdict
    marked: bool


class Redeliveries:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._unsettled: dict[Hashable, Reservation] = {}
        self._leaving: set[Reservation] = set()
        self._duplicates: dict[Hashable, list[Reservation]] = {}
        self._succeeded: OrderedDict[Hashable, None] = OrderedDict()
        self._just_succeeded: deque[Hashable] = deque(maxlen=capacity)
        """These enter `_succeeded` only when that is searched, which most workers seldom do."""
        self._unapplied: OrderedDict[Hashable, _Unapplied] = OrderedDict()
        self._unapplied_bytes = 0

    def arrive(self, reservation: Reservation, message: Message) -> Duplicate | None:
        """Return None for a delivery that needs a verdict of its own."""
        key = (message.id, message.token, message.sent, message.turn, message.copy)
        # A workflow's step can also be published twice, by a worker that repeats the one before.
        # So can a suspended job, if whoever has woken it is slow to say so.
        may_be_duplicate = reservation.delivery.crashes or message.flows or message.journal
        if (first := self._unsettled.setdefault(key, reservation)) is reservation:
            reservation.key = key
            if may_be_duplicate and (verdict := self._recall(key, reservation.marked)):
                if type(verdict.action) is not Release:
                    return Duplicate(reservation, verdict)
                # This worker held it when a connection dropped, so the broker's "crash" was none.
                reservation.delivery = replace(reservation.delivery, crashes=0)
        elif reservation.marked and not first.marked:
            first.delivery = replace(first.delivery, started=True)
        elif first in self._leaving:
            self._leaving.remove(first)
            first.key, reservation.key, self._unsettled[key] = None, key, reservation
            crashes = min(first.delivery.crashes, reservation.delivery.crashes)  # as above
            reservation.delivery = replace(reservation.delivery, crashes=crashes)
        elif may_be_duplicate:
            self._keep_duplicate(reservation, key)
            return Duplicate(reservation, None)
        return None

    def on_release(self, reservation: Reservation) -> None:
        """Note that nothing is left to do for a delivery but to give it back."""
        if reservation.key is not None:
            self._leaving.add(reservation)

    def close(self, reservation: Reservation, verdict: Verdict, applied: bool) -> Duplicate | None:
        """Note whether a verdict took effect, and return a duplicate that was waiting for it.

        A message gets successors or a dead letter at most once from this worker. After that, any
        other copy of the message is only acknowledged.

        A success that is in the store is not remembered here. Triage asks the store instead,
        because a server that fails over can bring a message back and forget its result.
        """
        if (key := reservation.key) is None:
            return None
        del self._unsettled[key]
        if self._leaving:
            self._leaving.discard(reservation)
        if not reservation.stored and (verdict is DONE or verdict.is_conclusive()):
            self._just_succeeded.append(key)
        if self._duplicates and key in self._duplicates:
            latest = self._duplicates[key].pop()  # the likeliest still to be this worker's
            if not self._duplicates[key]:
                del self._duplicates[key]
            latest.key, self._unsettled[key] = key, latest
            latest.window.reweigh(latest, len(latest.delivery.body))
            is_done = applied and type(verdict.action) is not Release
            return Duplicate(latest, DONE if is_done else verdict)
        if not applied and not verdict.is_conclusive():
            self._keep_unapplied(key, _Unapplied(verdict, reservation.marked))
        return None

    def _keep_duplicate(self, duplicate: Reservation, key: Hashable) -> None:
        """The first delivery counts against the window already, and the two can share one body."""
        self._duplicates.setdefault(key, []).append(duplicate)
        duplicate.window.discount(duplicate)
        if (body := self._unsettled[key].delivery.body) == duplicate.delivery.body:
            duplicate.delivery = replace(duplicate.delivery, body=body)
            duplicate.window.reweigh(duplicate, 0)

    def _recall(self, key: Hashable, marked: bool) -> Verdict | None:
        while self._just_succeeded:
            self._succeeded[self._just_succeeded.popleft()] = None
            if len(self._succeeded) > self._capacity:
                self._succeeded.popitem(last=False)
        if key in self._succeeded:
            return DONE
        unapplied = self._forget(key)
        return unapplied.verdict if unapplied and (unapplied.marked or not marked) else None

    def _keep_unapplied(self, key: Hashable, unapplied: _Unapplied) -> None:
        self._forget(key)
        self._unapplied[key] = unapplied
        self._unapplied_bytes += unapplied.verdict.size()
        while len(self._unapplied) > self._capacity or self._unapplied_bytes > _MAX_UNAPPLIED_BYTES:
            self._forget(next(iter(self._unapplied)))

    def _forget(self, key: Hashable) -> _Unapplied | None:
        if unapplied := self._unapplied.pop(key, None):
            self._unapplied_bytes -= unapplied.verdict.size()
        return unapplied
