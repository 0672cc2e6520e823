"""A clock in the file, for rates. It runs on evenly when the host's time is set or it restarts."""

import time
from sqlite3 import Connection


def read(db: Connection) -> float:
    return _now(db)[0]


def advance(db: Connection) -> float:
    """Read the clock in a write transaction. No later reading is lower than this one."""
    now = _now(db)
    db.execute("INSERT OR REPLACE INTO steady_clock VALUES (1, ?, ?, ?)", now)
    return now[0]


def _now(db: Connection) -> tuple[float, float, float]:
    last = db.execute("SELECT reading, wall, monotonic FROM steady_clock").fetchone()
    wall, monotonic = time.time(), time.monotonic()
    if last is None:
        return 1, wall, monotonic
    reading, last_wall, last_monotonic = last
    # Only a restart of the host takes the monotonic clock back.
    passed = monotonic - last_monotonic if monotonic >= last_monotonic else wall - last_wall
    return reading + max(0, passed), wall, monotonic
