"""Laying a workflow out as messages."""

from collections import defaultdict
from collections.abc import Callable

from msgspec import Raw

from aqworker.client import Client
from aqworker.client.entries import UNFINISHED_TTL
from aqworker.client.plans import Draft, Plan
from aqworker.drivers.broker import Lane
from aqworker.errors import InvalidArgument
from aqworker.formats import message
from aqworker.formats.codec import too_large
from aqworker.formats.message import Cohort, Flow, Hop, Message, Step
from aqworker.workflows import steps


class Planner:
    def __init__(self, client: Client | None, new_id: Callable[[], str] = message.new_id) -> None:
        self.plan = Plan()
        self.new_id = new_id
        self.cohort: Cohort | None = None
        """Set for a group whose handle will be asked for its members' results."""
        self.queues: dict[str, set[str]] = defaultdict(set)
        """The queues of each workflow's steps, by the workflow's id."""
        self._client = client
        self._gatherings: list[tuple[str, steps.Gathering]] = []

    def start(self, draft: Draft, hops: list[Hop], within: list[Flow]) -> None:
        if within:
            self._enlist(draft, within)
            draft.message.next = hops or None
        self.plan.starts.append(draft)

    def start_with(self, step: Step, argument: Raw, hops: list[Hop]) -> None:
        """Start a step whose first argument is known already."""
        begun, delay = steps.begin(step, argument, hops, step.message.parent)
        self.plan.starts.append(Draft(begun, Lane(step.queue, step.track), delay))

    def later(self, draft: Draft, countdown: float | None, within: list[Flow]) -> Step:
        self._enlist(draft, within)
        self.plan.later.append(draft)
        return Step(draft.message, *draft.lane, countdown or 0)

    def count_in(self, job: Message, flow: Flow | None = None) -> None:
        """Note a job that has a handle. `flow` is the chain that it stands for."""
        if self.cohort is not None and (job.tracked or flow):
            self.cohort.size += 1
            job.cohort = self.cohort
            if flow is not None:
                flow.cohort = self.cohort

    def gather(self, group: str, gathering: steps.Gathering) -> None:
        assert self._client is not None
        self._client.require_store("a fan-in")
        self._gatherings.append((group, gathering))

    def finish(self) -> Plan:
        """Give every step its root, the first task, and only then write the fan-ins down."""
        plan = self.plan
        for draft in (*plan.starts, *plan.later):
            if draft.message.flows and draft.message.root is None:
                draft.message.root = plan.starts[0].message.id if plan.starts else None
            if self.cohort is not None:
                self.cohort.delay = max(self.cohort.delay, draft.delay)
        for group, gathering in self._gatherings:
            assert self._client is not None
            body = message.encode(gathering)
            if len(body) > (limit := self._client.settings.max_message_size):
                raise too_large("what follows the group", len(body), limit)
            plan.entries.append(steps.fan_in_entry(group, body, UNFINISHED_TTL, final=False))
        return plan

    def _enlist(self, draft: Draft, within: list[Flow]) -> None:
        step = draft.message
        if step.token or step.unique:
            raise InvalidArgument(f"{step.task}: a step of a workflow cannot have id or unique")
        step.flows, step.tracked = within, True
        for flow in within:
            self.queues[flow.id].add(draft.lane.queue)
