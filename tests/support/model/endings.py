"""How work ends if nobody revokes it, and which of its calls run on the way.

Retries, limits, orders, pauses and lost workers do not appear here: they may change no ending.
"""

from dataclasses import dataclass

from tests.support.model import scripts as s

FAILED = "failed"
"""In a value, the place of a failure that was kept as a result."""
REVOKED = "revoked"
TIMED_OUT = "timed out"


@dataclass(frozen=True)
class Success:
    value: object


@dataclass(frozen=True)
class Failure:
    culprits: frozenset[str]
    """The error is that of one of these calls, whichever failed first."""


@dataclass(frozen=True)
class Stuck:
    """It waits for ever, for a signal that is never sent or a countdown that never ends."""


def value_of(call, previous, got):
    inputs = [str(each) for each in (previous, *got) if each is not None]
    return f"{call.name}({' '.join(inputs)})".replace("'", "")


class Model:
    """Work that is given again is resumed: it keeps whatever had succeeded."""

    def __init__(self, signals):
        self._signals = signals
        self._kept = {}
        self._is_mended = False
        self.ran = {}
        """The name of each call that runs in this round, with its ending."""

    def mend(self):
        """Begin the second round."""
        self._is_mended, self.ran = True, {}

    def ending(self, work, previous=None):
        if work in self._kept:
            return self._kept[work]
        match work:
            case s.Call(never_due=True):
                return Stuck()
            case s.Call():
                ending = self.ran[work.name] = self._of_call(work, previous)
            case s.Chain():
                ending = self._of_chain(work)
            case s.Group():
                ending = self._of_group(work)
        if isinstance(ending, Success):
            self._kept[work] = ending
        return ending

    def _of_call(self, call, previous):
        got = []
        for op in call.body:
            if not isinstance(ending := self._of_operation(op), Success):
                return ending
            got.append(ending.value)
        if call.trouble in s.FATAL and not self._is_mended:
            return Failure(frozenset([call.name]))
        return Success(value_of(call, previous, got))

    def _of_operation(self, op):
        match op:
            case s.WaitFor(times_out=True):
                return Success(TIMED_OUT)
            case s.WaitFor():
                return Success(op.name) if op.name in self._signals else Stuck()
            case s.Run():
                return self.ending(op.work)
            case s.Await():
                return self._kept.setdefault(op.work, _caught(self.ending(op.work)))
        return Success(None)

    def _of_chain(self, chain):
        ending = Success(None)
        for part in chain.parts:
            if not isinstance(ending := self.ending(part, ending.value), Success):
                break
        if isinstance(ending, Failure) and chain.on_error:
            self.ending(chain.on_error)
        return ending

    def _of_group(self, group):
        endings = [self.ending(member) for member in group.parts]
        if group.return_exceptions:
            endings = [_caught(each) for each in endings]
        if failures := [each.culprits for each in endings if isinstance(each, Failure)]:
            return Failure(frozenset().union(*failures))
        return Success(tuple(each.value for each in endings))


def _caught(ending):
    return Success(FAILED) if isinstance(ending, Failure) else ending
