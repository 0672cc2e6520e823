"""Django's 201 priorities, as the few that a queue has lanes for."""

import bisect

_BANDS = {
    1: (),
    3: (1,),
    5: (1, 50),
    7: (1, 10, 50),
    9: (1, 10, 40, 70),
}
"""For each number of levels, the least priority of each level above 0. Those below mirror them.

The bands near 0 are narrow, because a project that uses 1 and 10 means them to differ.
"""

MOST_LEVELS = max(_BANDS)


def read_levels(value: object) -> int:
    if (text := str(value).strip()) not in map(str, _BANDS):
        raise ValueError(f"must be one of {', '.join(map(str, _BANDS))}, not {value!r}")
    return int(text)


def level_of(priority: int, levels: int) -> int:
    """0 stays 0, which is also the priority of the queue's other jobs."""
    level = bisect.bisect_right(_BANDS[levels], abs(priority))
    return level if priority >= 0 else -level
