"""The order in which the jobs of one throttled task start."""

import itertools
import time
from collections import Counter
from typing import NamedTuple

from aqworker.formats.message import Message

_MOST_KEYS = 50_000


class Rank(NamedTuple):
    """The least goes first."""

    level: int
    """The job's priority, negated."""
    round: int
    """Each fairness key has one job in a round, so the keys take turns."""
    sent: float
    arrival: int


class Ranks:
    def __init__(self) -> None:
        self._arrivals = itertools.count()
        self._current_round: Counter[int] = Counter()
        self._last_round: dict[tuple[int, int], int] = {}  # by level and the hash of a key

    def new(self, message: Message) -> Rank:
        level = -message.priority
        sent = time.time() if message.sent is None else message.sent
        return Rank(level, self._round(level, message), sent, next(self._arrivals))

    def on_start(self, rank: Rank) -> None:
        self._current_round[rank.level] = max(self._current_round[rank.level], rank.round)

    def clear(self) -> None:
        """Call it when no job waits."""
        self._last_round.clear()

    def _round(self, level: int, message: Message) -> int:
        keys = (message.limit_key, message.keys and message.keys.fair_by)
        current, last = self._current_round[level], self._last_round
        if not any(keys) and not last:
            return current
        key = (level, hash(keys))
        round = max(last.pop(key, 0), current) + 1
        last[key] = round
        if len(last) > _MOST_KEYS:
            self._last_round = dict(itertools.islice(last.items(), _MOST_KEYS // 2, None))
        return round
