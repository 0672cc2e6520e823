"""Choosing the jobs that a worker gets."""

import math

from aqworker.drivers.broker import PAGE, read_count
from aqworker.drivers.sqlite.store.waitlists import rows
from aqworker.drivers.sqlite.store.waitlists.gates import Gate, gate_name
from aqworker.drivers.sqlite.store.waitlists.jobs import Jobs
from aqworker.drivers.sqlite.store.waitlists.rows import Line, Row, Stage
from aqworker.drivers.waitlists import LONGEST_REST, Taken, TakeReply, TakeRequest


class Taking:
    """One request, within one transaction."""

    def __init__(self, jobs: Jobs, request: TakeRequest, owner: str) -> None:
        self._jobs = jobs
        self._lines = jobs.lines
        self._request = request
        self._owner = owner
        self._taken: list[Taken] = []
        self._size = 0
        self._refusals = 0

    def look(self) -> TakeReply | None:
        """Return the reply if it can be given without a write."""
        reply = self._reply()
        has_work = self._jobs.has_abandoned() or (self._request.most and reply.next_due == 0)
        return None if has_work else reply

    def take(self) -> TakeReply:
        queues, track = self._request.queues, self._request.track
        for queue in queues:
            self._jobs.end_delays(queue)
        self._lines.end_waits(queues, track)
        # Other writers wait meanwhile, so further shut gates are left to the next request.
        while self._left and self._refusals < PAGE:
            if not (due := self._lines.due(queues, track, self._left)):
                break
            share = math.ceil(self._left / len(due))
            for line in due:
                if self._left:
                    self._serve(line, share)
        return self._reply()

    @property
    def _left(self) -> int:
        is_full = self._taken and self._size >= self._request.max_bytes
        return 0 if is_full else self._request.most - len(self._taken)

    def _serve(self, line: Line, share: int) -> None:
        lines, gate, room = self._lines, None, math.inf
        if terms := self._request.terms.get(line.task):
            gate = Gate(lines, gate_name(line.ns, terms.limit, line.limit_key))
            gate.follow(terms)
            room = 0 if gate.opens_at > lines.now else gate.room_for(line, terms)
            if room <= 0:
                self._turn_away(line, gate)
                return
        for _ in range(int(min(share, room))):
            if not self._left or (row := lines.front(line)) is None:
                break
            if gate and terms:
                if gate.opens_at > lines.now:
                    break
                gate.let_through(row, terms)
            self._hold(row)
        lines.send_back(line)
        lines.close_if_empty(line)

    def _turn_away(self, line: Line, gate: Gate) -> None:
        lines = self._lines
        self._refusals += 1
        if (row := lines.front(line)) and row.crashes:
            self._hold(row, may_start=False)
            lines.close_if_empty(line)
        elif gate.opens_at > lines.now:
            lines.send_back(line, min(gate.opens_at, lines.now + LONGEST_REST), gate.name)
        else:
            lines.wait_for_room(line, gate.name)

    def _hold(self, row: Row, may_start: bool = True) -> None:
        row.stage, row.latest, row.owner = Stage.HELD, None, self._owner
        row.hold_turn, row.hold_number = row.turn, self._request.number
        rows.save(self._lines.db, row)
        body = rows.body(self._lines.db, row)
        crashes, started = read_count(row.crashes)
        start_in = 0 if row.start is None else row.start - self._lines.now
        start_in = start_in if may_start else math.inf
        self._taken.append(
            Taken(row.job, row.queue, body, bool(row.merged), row.turn, crashes, started, start_in)
        )
        self._size += len(body)

    def _reply(self) -> TakeReply:
        queues, track = self._request.queues, self._request.track
        waits = [self._jobs.seconds_until_due(queue) for queue in queues]
        waits += [self._lines.seconds_until_due(queue, track) for queue in queues]
        return TakeReply(self._taken, max(0, min(waits, default=math.inf)))
