"""Telling how each part of a workflow stands, from its outline and from its jobs' records."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Raw

from aqworker.config import names
from aqworker.formats.outline import CallShape, ChainShape, GroupShape, Outline, Shape, numbered_id
from aqworker.formats.records import ENQUEUED_STEP, GROUP, JobState, Record
from aqworker.monitor.workflows.boxes import UNDER_WAY, Box, BoxState
from aqworker.monitor.workflows.gates import PASSED, Gate, gate_after, inferred
from aqworker.monitor.workflows.reading import Found, Reading, box_of
from aqworker.monitor.workflows.tallies import LARGE, Tallies, Tally
from aqworker.workflows import failing
from aqworker.workflows.generations import Generations

_PARTS_SHOWN, _MEMBERS_SHOWN, _INNER_MEMBERS_SHOWN = 25, 12, 6
_MAX_JOINED = 2000
"""A fan-in's results come in one reply, so a larger one is not asked."""
_ERROR_TASKS_SOUGHT = 5

_LAGGING = "A large group is counted in passes, so its counts can be some seconds old."


class Place(NamedTuple):
    """Where a shape is in its workflow."""

    base: int = 0
    """The number at which the innermost member around it begins."""
    chain: str = ""
    """The id of the chain that it is a part of."""
    is_in_group: bool = False


class Steps:
    """A box has its parts and its error task only if it is `shown`. Otherwise it has its state."""

    def __init__(self, reading: Reading, tallies: Tallies, id: str, outline: Outline) -> None:
        self._reading, self._tallies = reading, tallies
        self._id, self._outline = id, outline
        self._generations = Generations(reading.store, reading.settings)
        kept_for = min(outline.result_expires, reading.settings.result_expires)
        self._is_old = time.time() - outline.sent > kept_for
        self._seeks_letters = self._is_old
        self._counted: dict[tuple[str, BoxState], Tally] = {}
        self.resumed_at = 0.0
        """When the last step that was resumed was sent again."""

    async def read(self, is_revoked: bool) -> Box:
        self._seeks_letters |= await self._generations.read(self._id) is not None
        state = BoxState.UNKNOWN if self._is_old else BoxState.QUEUED
        gate = Gate(state, self._outline.sent, is_revoked)
        return await self._part(self._outline.shape, Place(), gate, shown=True)

    def id_of(self, shape: Shape, place: Place) -> str:
        if isinstance(shape, CallShape) and shape.id:
            return shape.id
        if shape.number is None:
            return place.chain
        return numbered_id(self._outline.seed, place.base + shape.number)

    async def _part(self, shape: Shape, place: Place, gate: Gate, shown: bool = False) -> Box:
        match shape:
            case CallShape():
                return await self._call(shape, place, gate)
            case ChainShape():
                box = await self._chain(shape, place, gate, shown)
            case GroupShape():
                box = await self._group(shape, place, gate, shown)
        if shown and shape.on_error:
            box.on_error = await self._error_task(
                shape.on_error, self.id_of(shape, place), place, box
            )
        return box

    async def _call(self, call: CallShape, place: Place, gate: Gate) -> Box:
        found = None if gate.is_shut else await self._own_job(call, place)
        if found is None:
            box = inferred(call, gate)
        else:
            box = box_of(found)
            box.name, box.queue = call.task, box.queue or call.queue
            if found.earlier and found.record:
                self.resumed_at = max(self.resumed_at, found.record.sent or 0)
            if (
                gate.state is BoxState.SUCCEEDED and box.state in UNDER_WAY
            ):  # it has only just ended
                box.state = BoxState.SUCCEEDED
        if gate.is_revoked and box.state in (BoxState.QUEUED, BoxState.DELAYED):
            box.state, box.until = BoxState.NEVER_RAN, None
        elif gate.is_revoked and box.state in (BoxState.RETRYING, BoxState.WAITING):
            box.state, box.until, box.waiting_for = BoxState.REVOKED, None, ()
        elif found is None and box.state in (BoxState.QUEUED, BoxState.DELAYED):
            box.id = self.id_of(call, place)
        return box

    async def _own_job(self, call: CallShape, place: Place) -> Found | None:
        """Return None unless there is a record of this very call."""
        found = await self._reading.find(
            self.id_of(call, place), self._seeks_letters or not call.is_tracked
        )
        if (record := found.record) is None:
            return None
        if record.same_as:
            found = await self._reading.find(record.same_as[0])
            return found if found.record else None
        if call.id and record.workflow != self._id:  # a later job has taken the id
            return None
        is_of_chain = call.number is None and record.step <= ENQUEUED_STEP
        return None if is_of_chain else found

    async def _chain(self, chain: ChainShape, outer: Place, gate: Gate, shown: bool) -> Box:
        id = self.id_of(chain, outer)
        place, box = outer._replace(chain=id), Box("chain", "", gate.state)
        # A chain that ends another shares its job, which may have been stopped before either.
        job = None if gate.is_shut else await self._reading.find(id, self._seeks_letters)
        record = job.record if job else None
        gates, parts = await self._along(chain.parts, place, gate, record)
        at = next((at for at, p in enumerate(parts) if p.state is not BoxState.SUCCEEDED), -1)
        box.state, box.has_begun = parts[at].state, any(part.has_begun for part in parts)
        box.name, box.ended_at = parts[-1].name or GROUP, parts[-1].ended_at
        if job and chain.number is not None:
            _add_job(box, job)
        if shown:
            wanted = at % len(parts)
            key = f"c{id[:8]}{len(parts)}"
            box.window, chosen = self._reading.window(key, len(parts), _PARTS_SHOWN, wanted)
            for at in chosen:
                box.parts.append(await self._part(chain.parts[at], place, gates[at], shown))
                box.parts[-1].position = at
            if job and record and box.parts and chosen[-1] == len(parts) - 1:
                _add_last_job(box.parts[-1], job)
        return box

    async def _along(
        self, shapes: Sequence[Shape], place: Place, gate: Gate, job: Record | None
    ) -> tuple[list[Gate], list[Box]]:
        """Return the gate and the box of each part of a chain."""
        is_stopped = job is not None and job.state in (JobState.FAILURE, JobState.REVOKED)
        if job and job.state is JobState.REVOKED and not job.stopped_by:
            gate = gate._replace(is_revoked=True)
        if job and job.state is JobState.SUCCESS:
            gate = PASSED
        begun = await self._last_call_begun(shapes, place, gate)
        gates: list[Gate] = []
        parts: list[Box] = []
        for at, shape in enumerate(shapes):
            if at < begun or gate == PASSED:
                now = PASSED
            else:
                now = gate_after(parts[-1], gate, self._is_old, is_stopped) if parts else gate
            box = await self._part(shape, place, now)
            if box.has_begun and parts and parts[-1].state is not BoxState.SUCCEEDED:
                gates = [PASSED] * at
                parts = [await self._part(each, place, PASSED) for each in shapes[:at]]
            elif not box.has_begun and box.state is not BoxState.UNCOUNTED and now != PASSED:
                # The chain's record knows better whether this was sent.
                has_job = job is not None and at == len(shapes) - 1 and type(shape) is CallShape
                never_runs = is_stopped and (has_job or (parts and now.state is BoxState.QUEUED))
                if never_runs or (has_job and now.state is BoxState.UNKNOWN):
                    now = now._replace(
                        state=BoxState.NEVER_RAN if never_runs else BoxState.NOT_REACHED
                    )
                    box = await self._part(shape, place, now)
            gates.append(now)
            parts.append(box)
        return gates, parts

    async def _last_call_begun(self, shapes: Sequence[Shape], place: Place, gate: Gate) -> int:
        """Read a chain's calls together. A group before one that has begun needs no count."""
        calls = [
            (at, s) for at, s in enumerate(shapes) if type(s) is CallShape and not gate.is_shut
        ]
        found = await self._reading.each(lambda call: self._own_job(call[1], place), calls)
        return max((at for (at, _), job in zip(calls, found, strict=True) if job), default=0)

    async def _group(self, group: GroupShape, place: Place, gate: Gate, shown: bool) -> Box:
        id, has_passed = self.id_of(group, place), gate.state is BoxState.SUCCEEDED
        if has_passed and group.catches:  # which says nothing of any one member
            gate = Gate(BoxState.UNKNOWN)
        is_uniform = gate.is_shut or gate.state is BoxState.SUCCEEDED
        if (tally := self._counted.get((id, gate.state))) is None:
            tally = self._counted[id, gate.state] = self._tallies.of(id, group)
            if not is_uniform:
                await self._count(id, group, tally, place, gate)
        counts = {gate.state: tally.size} if is_uniform and tally.size else tally.counts()
        if has_passed or (not counts and gate.state is BoxState.QUEUED):
            state = BoxState.SUCCEEDED
        else:
            state = _state_of_group(counts, group.catches) if counts else gate.state
        box = Box("group", "", state, has_begun=tally.has_begun, catches=group.catches)
        box.counts = counts
        if shown:
            size = _INNER_MEMBERS_SHOWN if place.is_in_group else _MEMBERS_SHOWN
            box.window, chosen = self._reading.window(f"g{id[:8]}", tally.size, size)
            in_order = is_uniform or tally.size <= size
            order = range(tally.size) if in_order else tally.having(*BoxState)
            for index in [*itertools.islice(order, chosen.start, chosen.stop)]:
                known = PASSED if tally[index] is BoxState.SUCCEEDED else gate
                box.parts.append(await self._member(tally, index, place, known, shown))
        return box

    async def _member(
        self, tally: Tally, index: int, group: Place, gate: Gate, shown: bool = False
    ) -> Box:
        shape, number = tally.member(index)
        box = await self._part(shape, Place(group.base + number, is_in_group=True), gate, shown)
        if isinstance(shape, GroupShape) and not shape.runs and not gate.is_shut:
            box.state = BoxState.SUCCEEDED
        box.position = index
        return box

    async def _count(
        self, id: str, group: GroupShape, tally: Tally, place: Place, gate: Gate
    ) -> None:
        reading, left = self._reading, tally.unsettled()
        most = max(1, LARGE // 2 // max(1, tally.widest))
        while batch := [*itertools.islice(left, min(most, reading.batch))]:
            if tally.is_large and not reading.has_time:
                tally.cursor = batch[0]
                reading.notes[_LAGGING] = None
                break
            for box in await reading.each(lambda at: self._member(tally, at, place, gate), batch):
                assert box.position is not None
                tally[box.position] = box.state
                tally.has_begun |= box.has_begun
        counts = tally.counts()
        if BoxState.UNCOUNTED in counts:
            reading.is_partial, tally.cursor = True, next(tally.having(BoxState.UNCOUNTED))
        if BoxState.UNKNOWN in counts and tally.size <= _MAX_JOINED:
            # A fan-in keeps its members' results for longer than their records last.
            for member, result in (await reading.store.joined(id)).items():
                if not group.catches or (result and not failing.is_failure(Raw(result))):
                    tally[int(member)], tally.has_begun = BoxState.SUCCEEDED, True

    async def _error_task(self, call: CallShape, flow: str, place: Place, guarded: Box) -> Box:
        """Each failure of a workflow sends its error task with another id. This is the latest."""
        reading, first = self._reading, self.id_of(call, place)
        if (now := await self._generations.read(flow)) is None:
            return inferred(call, Gate(BoxState.NOT_NEEDED))
        latest = now.number if now.has_failed else now.number - 1
        for number in range(latest, -1, -1)[: 1 if now.has_failed else _ERROR_TASKS_SOUGHT]:
            found = await reading.find(names.digest(first, number) if number else first)
            if found.record:
                return box_of(found)
        # A chain that ends another shares its id, and so the failures from before it began.
        if not now.has_failed or guarded.state is BoxState.NEVER_RAN:
            return inferred(call, Gate(BoxState.NOT_NEEDED))
        return inferred(call, Gate(BoxState.UNKNOWN if self._is_old else BoxState.QUEUED))


def _state_of_group(counts: dict[BoxState, int], catches: bool) -> BoxState:
    ended = {BoxState.SUCCEEDED, *((BoxState.FAILED, BoxState.REVOKED) if catches else ())}
    return next((state for state in counts if state not in ended), BoxState.SUCCEEDED)


def _add_job(chain: Box, job: Found) -> None:
    """A chain's own job knows of ends that none of its steps does, such as a WorkflowError."""
    chain.earlier = job.earlier
    if job.record is None:
        return
    chain.id = job.id
    if job.record.state.final:
        own = box_of(job)
        chain.error = (
            own.error if chain.state not in (BoxState.FAILED, BoxState.UNCOUNTED) else None
        )
        chain.state, chain.ended_at = own.state, own.ended_at


def _add_last_job(last: Box, job: Found) -> None:
    """The last step has a page from the start, since its job is the chain's."""
    if last.kind == "call":
        last.id, last.earlier = job.id, []
