"""Laying a workflow out as messages, from its end to its beginning."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from msgspec import Raw

from aqworker.client import Client, copies, outlines
from aqworker.client.due_times import LONG_DELAY
from aqworker.client.entries import UNFINISHED_TTL
from aqworker.client.plans import Draft, Plan
from aqworker.client.waiting import job_ahead_in
from aqworker.config import units
from aqworker.context import CurrentJob
from aqworker.drivers.broker import Lane
from aqworker.errors import InvalidArgument
from aqworker.flow_control.waiters import full_sequence
from aqworker.formats import message, outline
from aqworker.formats.codec import too_large
from aqworker.formats.message import (
    Caller,
    Catch,
    Cohort,
    Finish,
    Flow,
    Fork,
    Hop,
    Join,
    JoinV2,
    Message,
    Report,
    Start,
    Step,
)
from aqworker.formats.outline import CallShape, GroupShape, Outline, Shape
from aqworker.formats.records import GROUP
from aqworker.workflows import steps
from aqworker.workflows.outlining import Numbering
from aqworker.workflows.steps import Gathering, Page, Route

_NOWHERE = Lane("", "")
_PAGE_BYTES = 2**18
_SHARE_OF_FAILURES = 4
"""All the failures that a workflow's fan-ins take may fill this part of one message."""


class Layout(NamedTuple):
    routes: list[Route]
    """How the work begins: one route for each step that has nothing to wait for."""
    handle: Callable[[], Any]
    """Makes the work's handle, once the plan has been sent."""
    shape: Shape


class Planner:
    def __init__(
        self,
        client: Client | None,
        seed: str | None = None,
        caller: Caller | None = None,
        is_hidden: bool = False,
        id: str | None = None,
    ) -> None:
        """The same `seed` gives the same ids.

        `is_hidden` is for a caller that hides its arguments, and may pass them to any step.
        """
        self.plan = Plan()
        self.numbering = Numbering(seed or outline.seed_of(message.new_id()))
        self.new_id = self.numbering.new_id
        self.id = id or outline.numbered_id(self.numbering.seed, 0)
        """The workflow's id: that of a `run`, or else of the outermost chain or group."""
        self.cohort: Cohort | None = None
        """Set for a group whose handle will be asked for its members' results."""
        self.queues: dict[str, set[str]] = defaultdict(set)
        """The queues of each workflow's steps, by the workflow's id."""
        self.behind: dict[str, CurrentJob] = {}
        """The workflows with a step that cannot start before the job which sends them has ended."""
        self._client = client
        self._caller = caller
        self._is_hidden = is_hidden
        self._drafts: dict[int, Draft] = {}
        """By the identity of their messages, since chosen ids need not differ."""
        self._jobs: dict[str, Draft] = {}
        self._stored: dict[str, Gathering | Page] = {}
        self._catches: list[Catch] = []

    @property
    def client(self) -> Client:
        assert self._client is not None, "only work that holds a call has anything to plan"
        return self._client

    def step(
        self, kind: type[Step], draft: Draft, countdown: float | None, within: list[Flow]
    ) -> Step:
        self._add(draft, within)
        return kind(draft.message, *draft.lane, countdown or 0)

    def stand_in(self, chain: str, within: list[Flow]) -> Draft:
        """Return the job of a chain that ends in a group. It has a record, and is never sent."""
        job = Message(v=message.VERSION, id=chain, task=GROUP, flows=within)
        draft = self._jobs[chain] = self._drafts[id(job)] = Draft(job, _NOWHERE)
        return draft

    def promise(self, chain: str, has_handle: bool) -> None:
        """Let a chain's job read as PENDING from the start."""
        self.plan.promised.append(job := self._jobs[chain])
        if job.lane is _NOWHERE:
            job.lane = job.lane._replace(queue=min(self.queues[chain]))
        if has_handle:
            self.count_in(job.message)

    def count_in(self, job: Message) -> None:
        """Note a job that has a handle."""
        if self.cohort is not None and job.tracked:
            self.cohort.size += 1
            job.cohort = self.cohort
            for flow in job.flows or ():
                if flow.id == job.id:
                    flow.cohort = self.cohort

    def entrance(self, routes: list[Route]) -> list[Hop]:
        """Return the hops by which a step starts the work that follows it."""
        if len(routes) == 1:
            return routes[0]
        pages, size = [Page(steps.VERSION, [])], 0
        for route in routes:
            more = len(message.encode(route))
            if size and size + more > min(_PAGE_BYTES, self.client.settings.max_message_size // 2):
                pages.append(Page(steps.VERSION, []))
                size = 0
            pages[-1].routes.append(route)
            size += more
        fork = Fork(self.new_id(), len(pages))
        self._stored |= zip(steps.page_ids(fork), pages, strict=True)
        return [fork]

    def fan_in(
        self,
        group: str,
        constants: Sequence[Raw | None],
        hops: list[Hop],
        within: list[Flow],
        catches: bool,
    ) -> Sequence[Join | None]:
        """Return each member's slot. `constants` has the results that are known already."""
        known = {at: raw for at, raw in enumerate(constants) if raw is not None}
        if not (hops and (expected := len(constants) - len(known))):
            return [None] * len(constants)
        self.client.require_store("a fan-in")
        self._stored[group] = Gathering(steps.VERSION, len(constants), known, hops)
        kind = JoinV2 if catches or self._caller or any(flow.catch for flow in within) else Join
        shown, ignored = not isinstance(hops[0], Join | Report), _ignores_result(hops[0])
        return [kind(group, at, expected, shown, ignored) for at in range(len(constants))]

    def catch(self, slot: Join | None) -> Flow:
        """Return the boundary around a member of a group that has `return_exceptions`."""
        self._catches.append(catch := Catch(cast(JoinV2 | None, slot)))
        return Flow(self.new_id(), catch=catch)

    def finish(self, layout: Layout, wait: float) -> Plan:
        """Complete every step, and only then write down what the store keeps.

        `wait` is the sum of the delays before the last step.
        """
        plan, limit = self.plan, self.client.settings.max_message_size
        plan.starts = [self._start(route) for route in layout.routes]
        plan.later = list(self._drafts.values())
        plan.promised = [each for each in plan.promised if id(each.message) in self._drafts]
        for chain in self.behind.keys() & self._jobs.keys():
            self._jobs[chain].behind = self.behind[chain].id
        horizon = time.time() + wait if wait > LONG_DELAY else None
        for draft in plan.starts:
            if draft.message.flows:
                draft.message.horizon = horizon
        now = time.time()
        for draft in (*plan.starts, *plan.later):
            if draft.message.flows:
                draft.message.root = draft.message.root or plan.starts[0].message.id
                draft.message.sent = now  # or a chain's job would move in the list when it fails
            if self.cohort is not None:
                self.cohort.delay = max(self.cohort.delay, draft.delay)
        if plan.starts and self.client.has_store:
            self._outline(layout.shape, now, wait)
        for catch in self._catches:
            catch.room = limit // _SHARE_OF_FAILURES // len(self._catches)
        for name, stored in self._stored.items():
            if len(body := message.encode(stored)) > limit:
                what = "a member of" if isinstance(stored, Page) else "what follows"
                raise too_large(f"{what} the group", len(body), limit)
            plan.entries.append(steps.fan_in_entry(name, body, UNFINISHED_TTL + wait, final=False))
        return plan

    def _outline(self, shape: Shape, now: float, wait: float) -> None:
        """Later steps inherit the workflow's id. A run of one call needs no outline."""
        plan, settings, is_run = self.plan, self.client.settings, self._caller is not None
        if is_run or not isinstance(shape, CallShape):
            for draft in (*plan.starts, *plan.promised):
                draft.message.workflow = self.id
        if isinstance(shape, CallShape):
            return
        body = message.encode(
            Outline(
                v=outline.VERSION,
                seed=self.numbering.seed,
                shape=shape,
                sent=now,
                result_expires=settings.result_expires,
                parent=plan.starts[0].message.parent,
                is_run=is_run,
            )
        )
        # Only a cohort finds out that a group with nothing after it has ended.
        is_counted = self.cohort is not None and self.cohort.size > 0
        has_end = is_run or is_counted or not isinstance(shape, GroupShape)
        ttl = UNFINISHED_TTL if has_end else settings.result_expires + units.DAY
        if len(body) <= min(outlines.MAX_SIZE, settings.max_message_size):
            plan.entries.append(outlines.entry(self.id, body, ttl + wait))

    def _start(self, route: Route) -> Draft:
        first, *hops = route
        assert isinstance(first, Start)
        step = first.message
        step.next = hops or None
        if self._caller is not None:
            assert step.flows
            step.flows = [*step.flows[:-1], Flow(step.flows[-1].id, caller=self._caller)]
            step.copy = copies.new_copy_number()
        return self._drafts.pop(id(step))

    def _add(self, draft: Draft, within: list[Flow]) -> None:
        step = draft.message
        step.hidden |= self._is_hidden
        self._drafts[id(step)] = draft
        if step.keys and step.keys.debounce:
            raise InvalidArgument(
                f"{step.task}: a call in a chain or a group cannot have debounce, "
                "since it could be merged into a job that is no part of them"
            )
        if not within:
            return
        if step.token or step.unique:
            raise InvalidArgument(f"{step.task}: a step of a workflow cannot have id or unique")
        step.flows, step.tracked = within, True
        self._jobs[step.id] = draft
        for flow in within:
            self.queues[flow.id].add(draft.lane.queue)
        if ahead := job_ahead_in(full_sequence(step, draft.lane.queue), self.client.settings):
            self.behind |= {flow.id: ahead for flow in within}


def _ignores_result(hop: Hop) -> bool:
    match hop:
        case Join():
            return hop.ignored
        case Finish():
            return bool(hop.result)
    return isinstance(hop, Start | Fork)
