"""Which job stands for a workflow now, and which of its steps have failed.

`Flow.id` never changes, because members that are still under way carry it. Each resumption of a
workflow raises its generation in the store instead, and the job's id follows from the two.

A failing step lists itself, and only then reads the generation. A resumption raises the generation,
and then reads the list again. So either the failure is resumed, or it ends the new job.

The generation is raised only by the replay of the last failed step. Until then, a new job would
wait for a dead letter that may be discarded or may expire.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from aqworker.client import letter_notes
from aqworker.client.journal_endings import UNFINISHED_JOURNAL_TTL
from aqworker.config import names
from aqworker.config.settings import Settings
from aqworker.drivers.store import Entry, JoinCount, JoinTerms, Space, Store
from aqworker.formats import lineage
from aqworker.formats.message import Flow, Hop, Message, Step
from aqworker.formats.records import ENQUEUED_STEP, Failure
from aqworker.runtime.timing import together
from aqworker.workflows import steps

WAS_REVOKED = "it was revoked"

_RESENT = "+"


class Generation(NamedTuple):
    number: int
    has_failed: bool


class Generations:
    """Every method is safe to repeat. With no store, a workflow stays in generation 0."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._ttl = settings.dead_letter_expires + UNFINISHED_JOURNAL_TTL

    async def fail(
        self, step: Message, flows: Sequence[Flow], failure: Failure, revoked: bool = False
    ) -> list[Flow]:
        """Note that a step has ended these workflows, and return them as `current` would.

        Return no workflow for a step that has been resumed since: its failure no longer counts.
        """
        if not self._store.keeps_records:
            return list(flows)
        note = await letter_notes.read(self._store, step.id, step.token)
        if note and note.successor:
            return []
        if why := _why_final(step, failure, revoked, has_letter=note is not None):
            await self.close([flow.id for flow in flows], why)
        else:
            await together([self._list(flow.id, step.id) for flow in flows])
        numbers = {flow.id: await self._number(flow.id) for flow in flows}
        await self.write({id: Generation(number, True) for id, number in numbers.items()})
        return [in_generation(flow, numbers[flow.id]) for flow in flows]

    async def current(self, flow: Flow) -> Flow:
        """Return a workflow with the ids that its job and its error task have now."""
        return in_generation(flow, await self._number(flow.id))

    async def current_hops(self, hops: Sequence[Hop]) -> list[Hop]:
        """Return hops from the store, where each chain's last step has the id of its job now."""
        return [
            replace(hop, message=step_in_generation(hop.message, number))
            if isinstance(hop, Step)
            and lineage.ends_chain(hop.message)
            and (number := await self._number(lineage.origin(hop.message.id)))
            else hop
            for hop in hops
        ]

    async def read(self, flow: str) -> Generation | None:
        """Return None for a workflow that has never failed."""
        body = await self._store.read(flow, Space.GENERATION)
        return None if body is None else Generation(int(body) // 2, bool(int(body) % 2))

    async def write(self, generations: Mapping[str, Generation]) -> None:
        """The store ignores a lower step, so a late write cannot turn a workflow back.

        No step is that of an enqueue, which a full store would refuse.
        """
        ranks = {flow: 2 * each.number + each.has_failed for flow, each in generations.items()}
        await self._store.write_in_batches(
            [self._entry(flow, ENQUEUED_STEP + rank, b"%d" % rank) for flow, rank in ranks.items()]
        )

    async def failed_steps(self, flow: str) -> list[str]:
        """Return the ids of the steps that became dead letters, in any generation."""
        listed = await self._store.joined(_list_key(flow))
        return [step for step in listed if not step.startswith(_RESENT)]

    async def note_resent(self, flow: str, resent: Collection[str]) -> bool:
        """Note that these failed steps are about to be sent again. Return whether no other is left.

        Each step is listed once for its failure, and once more, with one byte, for its replay. So
        the list's totals answer this, in the same operation as the last note.
        """
        if not self._store.keeps_records:
            return True
        await together([self._list(flow, step) for step in resent])  # if an older worker has not
        counts = await together([self._list(flow, _RESENT + step, b"1") for step in resent])
        return any(count.members == 2 * count.size for count in counts)

    async def is_resumed(self, flows: Iterable[Flow]) -> bool:
        """Whether any of these workflows has been resumed."""
        return any(await together([self._number(flow.id) for flow in flows]))

    async def close(self, flows: Sequence[str], why: str) -> None:
        """Note that these workflows can never go on."""
        body = why.encode()
        await self._store.write_in_batches([self._entry(f"{id}:closed", 0, body) for id in flows])

    async def why_closed(self, flow: str) -> str | None:
        body = await self._store.read(f"{flow}:closed", Space.GENERATION)
        return None if body is None else body.decode()

    async def _number(self, flow: str) -> int:
        return generation.number if (generation := await self.read(flow)) else 0

    async def _list(self, flow: str, member: str, body: bytes = b"") -> JoinCount:
        terms = JoinTerms(0, 0, self._ttl, self._ttl)
        return await self._store.join(_list_key(flow), member, body, terms)

    def _entry(self, id: str, step: int, body: bytes) -> Entry:
        return Entry(id, "", step, False, self._ttl, body, space=Space.GENERATION)


def in_generation(flow: Flow, number: int) -> Flow:
    if not number:
        return flow
    id = lineage.with_generation(flow.id, number)
    return replace(flow, id=id, on_error=error_task_in_generation(flow, number), cohort=None)


def error_task_in_generation(flow: Flow, number: int) -> Step | None:
    """Each failure is reported by an unrelated job, which may fail and be resumed in its turn."""
    if (task := flow.on_error) is None:
        return None
    id = names.digest(task.message.id, number)
    alone = [Flow(id, task.message.task)]
    return replace(task, message=replace(task.message, id=id, flows=alone, expires=None))


def step_in_generation(step: Message, number: int) -> Message:
    """A group's handle has counted the failed job already, so the new one is in no cohort."""
    return replace(step, id=lineage.with_generation(step.id, number), cohort=None)


def _why_final(step: Message, failure: Failure, revoked: bool, has_letter: bool) -> str | None:
    """Return why the workflows that a failure ends can never be resumed, if they cannot."""
    if revoked:
        return WAS_REVOKED
    if not has_letter:
        return f"its step {step.id!r} ended with no dead letter to replay ({failure.brief()})"
    if steps.failure_is_taken(step):
        return "a group with return_exceptions has taken its failure as a result"
    return None


def _list_key(flow: str) -> str:
    return f"{flow}:failed"
