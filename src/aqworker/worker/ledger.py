"""Recognising a message that comes to this worker a second time.

When a connection drops or a lease lapses, the broker delivers again what the worker may still be
running, or has finished and could not settle. Such an echo is not run. It takes the verdict of
the first delivery instead.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from aqworker.brokers.base import Ack, Release
from aqworker.message import Message
from aqworker.worker.intake import Reservation
from aqworker.worker.verdicts import DONE, Verdict

_MAX_UNAPPLIED_BYTES = 64 * 2**20


class Ledger:
    def __init__(self, capacity: int, settle: Callable[[Reservation, Verdict], None]) -> None:
        self._capacity = capacity
        self._settle = settle
        self._in_hand: dict[Hashable, list[Reservation] | None] = {}  # with their echoes, if any
        self._succeeded: OrderedDict[Hashable, None] = OrderedDict()
        self._unapplied: OrderedDict[Hashable, tuple[Verdict, int]] = OrderedDict()
        self._unapplied_bytes = 0

    def enter(self, reservation: Reservation, message: Message) -> bool:
        """Note an arrival, and return False if it is an echo, which the ledger then sees to."""
        key = (message.id, message.token, message.sent, message.turn)
        is_redelivery = reservation.delivery.crashes > 0
        if key in self._in_hand:
            if is_redelivery:
                self._in_hand[key] = [*(self._in_hand[key] or ()), reservation]
                reservation.intake.discount(1)  # its first delivery is counted already
            return not is_redelivery
        reservation.key = key
        self._in_hand[key] = None
        if is_redelivery and (verdict := self._recall(key)):
            self._settle(reservation, verdict)
            return False
        return True

    def close(self, reservation: Reservation, verdict: Verdict, applied: bool) -> None:
        """Note that a verdict has been carried out, or could not be."""
        if (key := reservation.key) is None:
            return
        echoes = self._in_hand.pop(key)
        if type(verdict.action) is Ack:
            self._succeeded[key] = None
            if len(self._succeeded) > self._capacity:
                self._succeeded.popitem(last=False)
            verdict = DONE
        elif applied and type(verdict.action) is not Release:
            verdict = DONE
        elif not echoes and type(verdict.action) is not Release:
            self._keep_unapplied(key, verdict, len(reservation.delivery.body))
        if echoes:  # only the latest can still be held, and it becomes the one in hand
            *stale, latest = echoes
            latest.key = key
            self._in_hand[key] = stale or None
            latest.intake.discount(-1)
            self._settle(latest, verdict)

    def _recall(self, key: Hashable) -> Verdict | None:
        if key in self._succeeded:
            return DONE
        verdict, size = self._unapplied.pop(key, (None, 0))
        self._unapplied_bytes -= size
        return verdict

    def _keep_unapplied(self, key: Hashable, verdict: Verdict, size: int) -> None:
        self._recall(key)
        self._unapplied[key] = verdict, size
        self._unapplied_bytes += size
        while len(self._unapplied) > self._capacity or self._unapplied_bytes > _MAX_UNAPPLIED_BYTES:
            self._unapplied_bytes -= self._unapplied.popitem(last=False)[1][1]
