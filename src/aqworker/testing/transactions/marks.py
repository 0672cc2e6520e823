"""A point in a transaction, of which a harness can later ask whether it has committed."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple


class Fate(Enum):
    OPEN = auto()
    COMMITTED = auto()
    ROLLED_BACK = auto()


class Mark(NamedTuple):
    connection: object
    """Tells a transaction's own sends from those of its rivals."""
    fate: Callable[[], Fate]
    """Any thread may call it, since it does not use the connection."""
