"""Keeping what a workflow has in the store for as long as one of its steps may wait.

All of it expires after UNFINISHED_TTL unless it is prolonged. Deadlines are rounded up to whole
periods, and what the members of a group share is prolonged by the first of them to need a period.
So the cost does not grow with the square of the group's size.
"""

import contextlib
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from aqworker.client import due_times
from aqworker.client.entries import UNFINISHED_TTL
from aqworker.config import units
from aqworker.config.settings import Settings
from aqworker.drivers.store import JoinTerms, Space, Store, token_and_id
from aqworker.formats.message import Cohort, Flow, Fork, Hop, Join, Message, Step, Undecodable
from aqworker.runtime.batching import MAX_ITEMS
from aqworker.workflows import steps
from aqworker.workflows.generations import Generations

_PERIOD = due_times.LONG_DELAY
_FIRST_ONLY = JoinTerms(1, 0, units.DAY, units.DAY)


def first_failure_key(flow: Flow) -> str:
    return f"{flow.id}:error"


def is_at_risk(step: Message, delay: float) -> bool:
    """Whether a step's workflow or group could be near its expiry by the end of this delay."""
    return bool(step.flows or step.cohort) and time.time() + delay - (step.sent or 0) > _PERIOD


class Lifetimes:
    """Every method is safe to repeat."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._generations = Generations(store, settings)

    async def keep_alive(self, step: Message, delay: float) -> None:
        """Keep everything, for a step that is suspended for up to `delay` seconds."""
        if self._store.keeps_records and is_at_risk(step, delay):
            flows = step.flows or []
            now = [await self._generations.current(f) for f in flows if f.task or f.on_error]
            own = {(Space.JOB, flow.id) for flow in now if flow.task}
            own |= {(Space.GENERATION, flow.id) for flow in flows}
            failures = {first_failure_key(flow) for flow in now if flow.on_error}
            await _Prolonging(self._store, step, delay, True, own, failures).run()

    async def outlast(self, step: Message, delay: float) -> None:
        """Keep everything for a step that is delayed in a queue, where no revocation wakes it."""
        if self._store.keeps_records:
            await self.keep_alive(step, delay)
            await due_times.note(self._store, step, delay)

    async def outlast_others(self, ended: Message) -> None:
        """Keep what a step leaves behind, for as long as the others are known to be delayed."""
        if ended.horizon is not None and (delay := ended.horizon - time.time()) > 0:
            await self.outlast(ended, delay)

    async def keep_as_long_as(self, chain: str, fan_in: Join) -> None:
        """Call this after writing a chain's record, which may have undone a member's prolonging."""
        if (left := await self._store.time_left(Space.FAN_IN + fan_in.group)) > UNFINISHED_TTL:
            await self._store.prolong(left, [(Space.JOB, chain)])

    async def keep_resumable(self, step: Message, letter_expires: float) -> None:
        """Keep the fan-ins that a failed step's dead letter leads to. The records may expire."""
        if self._store.keeps_records:
            await _Prolonging(self._store, step, letter_expires, with_records=False).run()


@dataclass
class _Prolonging:
    """One walk through all that lies ahead of a step."""

    store: Store
    step: Message
    delay: float
    with_records: bool
    entries: set[tuple[Space, str]] = field(default_factory=set)
    joins: set[str] = field(default_factory=set)
    seen: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.period = math.ceil((time.time() + self.delay) / _PERIOD)
        self.ttl = self.period * _PERIOD - time.time() + UNFINISHED_TTL

    async def run(self) -> None:
        if self.with_records:
            self._add_flows(self.step.flows or ())
            if self.step.workflow:
                self.entries.add((Space.OUTLINE, self.step.workflow))
            for cohort in (self.step.cohort, *(flow.cohort for flow in self.step.flows or ())):
                if cohort and await self._is_mine(cohort.id):
                    await self._add_cohort(cohort)
        ahead = list(self.step.next or ())
        while ahead:
            with contextlib.suppress(Undecodable):  # which fails the workflow when it gets there
                ahead += await self._add_hop(ahead.pop())
        records = {each for each in self.entries if each[0] is Space.JOB}
        await self._prolong([*self.entries - records], [*self.joins])  # first: see keep_as_long_as
        await self._prolong([*records], [])

    async def _prolong(self, entries: list[tuple[Space, str]], joins: list[str]) -> None:
        for start in range(0, max(len(entries), len(joins)), MAX_ITEMS // 2):
            page = slice(start, start + MAX_ITEMS // 2)
            await self.store.prolong(self.ttl, entries[page], joins[page])

    def _add_flows(self, flows: Iterable[Flow]) -> None:
        for flow in flows:
            if flow.task is not None:
                self.entries.add((Space.JOB, flow.id))
            if flow.on_error or flow.catch:
                self.joins.add(first_failure_key(flow))

    async def _add_cohort(self, cohort: Cohort) -> None:
        """The set comes first. A member that joins it afterwards prolongs its own record."""
        key = f"{cohort.id}:ended"
        await self.store.prolong(self.ttl, [], [key])
        self.entries |= {(Space.JOB, token_and_id(job)[1]) for job in await self.store.joined(key)}

    async def _add_hop(self, hop: Hop) -> list[Hop]:
        """Return the hops that the store keeps behind this one."""
        match hop:
            case Step() if self.with_records:
                self._add_flows(hop.message.flows or ())
            case Join() if await self._is_mine(hop.group):
                self.joins.add(hop.group)
                if body := await self._add_stored(hop.group):
                    return steps.decode_gathering(body).next
            case Fork() if await self._is_mine(hop.id):
                bodies = [await self._add_stored(page) for page in steps.page_ids(hop)]
                pages = map(steps.decode_page, filter(None, bodies))
                return [each for page in pages for route in page.routes for each in route]
        return []

    async def _add_stored(self, id: str) -> bytes | None:
        self.entries.add((Space.FAN_IN, id))
        return await self.store.read(id, Space.FAN_IN)

    async def _is_mine(self, shared: str) -> bool:
        """Whether this walk is the one to prolong something that other members lead to as well."""
        if shared in self.seen:
            return False
        self.seen.add(shared)
        key = f"{shared}:{'kept' if self.with_records else 'resumable'}:{self.period}"
        walker = f"{self.step.id}:{self.step.turn}"
        return (await self.store.join(key, walker, b"", _FIRST_ONLY)).closed
