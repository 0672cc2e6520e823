"""Reading a queue's messages for operators. Nothing here writes."""

import time
from collections.abc import Sequence
from sqlite3 import Connection

from aqworker.drivers.broker import Lane
from aqworker.drivers.scans import Listed, MessageState, ScanPosition, ScanRequest

_IN_LANE = "FROM messages WHERE ns = :ns AND queue = :queue AND track = :track"
_DUE = f"""
    SELECT * FROM (
        SELECT due, id, 'ready' {_IN_LANE} AND owner IS NULL AND (due, id) <= (:time, :id)
        ORDER BY due DESC, id DESC LIMIT :most
    )
    UNION ALL SELECT due, id, 'held' {_IN_LANE} AND owner > '' AND (due, id) <= (:time, :id)
    ORDER BY 1 DESC, 2 DESC LIMIT :most
"""
_DELAYED = f"""
    SELECT due, id, 'delayed' {_IN_LANE} AND owner IS NULL AND (due, id) >= (:time, :id)
    ORDER BY due, id LIMIT :most
"""


def occupied(db: Connection, ns: str, lanes: Sequence[Lane]) -> list[Lane]:
    held = set(db.execute("SELECT queue, track FROM messages WHERE owner > '' AND ns = ?", [ns]))
    query = f"SELECT 1 {_IN_LANE} AND owner IS NULL LIMIT 1"
    return [
        lane
        for lane in lanes
        if lane in held or db.execute(query, {"ns": ns, **lane._asdict()}).fetchone()
    ]


def read(db: Connection, ns: str, lane: Lane, span: ScanRequest) -> list[Listed]:
    start = (min if span.due else max)((span.time, span.serial_64), (time.time(), 2**63 - 1))
    values = {"ns": ns, **lane._asdict(), "time": start[0], "id": start[1], "most": span.most}
    page, room = [], span.max_bytes
    with db:
        db.execute("BEGIN")  # so that every message that is found still has its body
        for due, id, standing in db.execute(_DUE if span.due else _DELAYED, values).fetchall():
            query = "SELECT CAST(body AS BLOB) FROM messages WHERE id = ?"
            (body,) = db.execute(query, [id]).fetchone()
            page.append(Listed(ScanPosition(due, id), lane.queue, body, MessageState(standing)))
            if (room := room - len(body)) <= 0:
                break
    return page


def heads(db: Connection, ns: str, lanes: Sequence[Lane]) -> list[bytes]:
    query = f"""
        SELECT CAST(body AS BLOB) {_IN_LANE} AND owner IS NULL AND due > :time ORDER BY due LIMIT 1
    """
    starts = ({"ns": ns, **lane._asdict(), "time": t} for lane in lanes for t in (0, time.time()))
    return [body for values in starts for (body,) in db.execute(query, values)]
