"""Ending the workflows of a step that did not succeed. Every part is safe to repeat."""

import logging
from collections.abc import Callable, Container

from msgspec import Raw

from aqworker.client import burial, outlines, refusals
from aqworker.client.entries import UNFINISHED_TTL
from aqworker.client.status_writer import StatusUpdate, StatusWriter
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Lane, Outgoing
from aqworker.drivers.store import JoinTerms
from aqworker.errors import PermanentRefusal, TaskFailed
from aqworker.formats import lineage, revocations
from aqworker.formats.codec import encode_failure
from aqworker.formats.letters import DeathReason
from aqworker.formats.message import Flow, Fork, Join, Message, Step, encode
from aqworker.formats.records import REVOKED, Failure, JobState, clip, record_of
from aqworker.workflows import callers, steps
from aqworker.workflows.callers import Callers
from aqworker.workflows.generations import Generations
from aqworker.workflows.hops import Hops, begin_after
from aqworker.workflows.lifetimes import Lifetimes, first_failure_key

logger = logging.getLogger("aqworker")

Ids = Container[str]

_LEAST_TEXT = 40
_FAILURE_BEGINS = bytes(encode_failure(TaskFailed("", "", ""))).partition(b",")[0]


class Failures:
    def __init__(
        self,
        backend: Backend,
        status_writer: StatusWriter,
        settings: Settings,
        is_revoked: Callable[[str], bool],
    ) -> None:
        self._broker = backend.broker
        self._store = backend.store
        self._status_writer = status_writer
        self._is_revoked = is_revoked
        self._hops = Hops(backend, status_writer, settings, is_revoked)
        self._callers = Callers(backend, settings)
        self._generations = Generations(backend.store, settings)
        self._lifetimes = Lifetimes(backend.store, settings)
        self._kept_for = settings.result_expires
        self._letter_expires = settings.dead_letter_expires

    async def fail(self, step: Message, failure: Failure) -> None:
        """End the workflows that a step is part of, as far as a group that catches its failure."""
        leads_to_group = any(isinstance(hop, Join | Fork) for hop in step.next or ())
        if leads_to_group and not steps.failure_is_taken(step):
            await self._lifetimes.keep_resumable(step, self._letter_expires)
        revoked = await self._revoked_flows(step, failure)
        for flow in await self.reach(step, failure, revoked):
            await self.tell(flow, step, failure)
            await self._status_writer.write(self.ending(flow, step, failure, revoked))

    async def reach(self, step: Message, failure: Failure, revoked_ids: Ids = ()) -> list[Flow]:
        """Return the workflows that the failure ends, as they are now, and then what catches it."""
        await self._lifetimes.outlast_others(step)
        flows = step.flows or []
        # Nothing inside a workflow that was revoked can save it.
        revoked = max((at + 1 for at, f in enumerate(flows) if f.id in revoked_ids), default=0)
        if failure == REVOKED and await self._is_caller_revoked(step):
            revoked = len(flows)
        beyond = steps.up_to_catch(flows[revoked:])
        ended = [flow for flow in (*flows[:revoked], *beyond) if not flow.catch]
        if ended:
            ended = await self._generations.fail(step, ended, failure, bool(revoked))
        # The other members of a group go on, and a dead letter has made the outline final already.
        if any(lineage.origin(f.id) == step.workflow and (f.task or f.caller) for f in ended):
            await outlines.end(self._store, step.workflow, self._kept_for)
        return [*ended, *(flow for flow in beyond if flow.catch)]

    def ending(
        self, flow: Flow, step: Message, failure: Failure, revoked_ids: Ids = ()
    ) -> list[StatusUpdate]:
        """Return the workflow's final record, unless it has none or shares the step's."""
        if flow.task is None or flow.id == step.id:
            return []
        record = steps.ending(flow, step, failure, lineage.origin(flow.id) in revoked_ids)
        return [StatusUpdate(record, step.reply_to, others_wait=steps.fans_in(step))]

    async def tell(self, flow: Flow, step: Message, failure: Failure) -> None:
        """Pass a workflow's first failure to its caller, its error task or its slot in a group."""
        if flow.caller:
            await self._callers.tell_failure(flow, step, failure)
        if flow.on_error and await self._is_first_failure(flow, step):
            await self._send_error_task(flow, flow.on_error, step, failure)
        if flow.catch and (slot := flow.catch.slot) and await self._is_first_failure(flow, step):
            value = _as_value(step.id, steps.fit_to_share(step, failure), flow.catch.room)
            await self._fill(slot, value, steps.outside(step, flow.id))

    async def _revoked_flows(self, step: Message, failure: Failure) -> Ids:
        """A step can meet its workflow's revocation in the store before the broadcast is here."""
        ids = {id for flow in step.flows or () for id in (flow.id, lineage.origin(flow.id))}
        heard = set(filter(self._is_revoked, ids))
        if heard or failure != REVOKED or not self._store.keeps_records:
            return heard
        keys = {key: id for id in ids for key in revocations.of_workflow(id)}
        return {keys[key] for key in await self._store.revoked_among(list(keys))}

    async def _is_caller_revoked(self, step: Message) -> bool:
        if not (caller := callers.caller_of(step)):
            return False
        keys = [*caller.revoked_by, revocations.of_work(caller.journal)]
        return bool(await self._store.revoked_among(keys))

    async def _fill(self, slot: Join, value: Raw, step: Message) -> None:
        """The step may become a dead letter, so no successor can take its message's place."""
        found = await self._hops.follow(step, value, [slot], numbered=True)
        if not isinstance(found, Failure):
            try:
                return await self._broker.publish_all([each.carrying_on() for each in found])
            except PermanentRefusal as refusal:
                why = refusals.failure_of(refusal, "the message for the next step")
                found = Failure("WorkflowError", why.message)
        stuck = [flow.id for flow in steps.up_to_catch(step.flows or [])]
        await self._generations.close(stuck, f"it failed with {found.brief()}")
        return await self.fail(step, found)

    async def _send_error_task(
        self, flow: Flow, task: Step, step: Message, failure: Failure
    ) -> None:
        for told in (failure, failure.brief()):
            texts = told.type, told.message, told.traceback
            report = steps.StepFailure(flow.id, step.id, step.task, *texts)
            message, delay = begin_after(step, task, Raw(encode(report)), [])
            handler = Outgoing(Lane(task.queue, task.track), encode(message), delay)
            try:
                await self._broker.publish_all([handler.carrying_on()])
                return
            except PermanentRefusal as refusal:
                cause = refusals.failure_of(refusal, "the error task")
        unsent = task.message
        letter = burial.new_letter(unsent.id, unsent, handler.body, DeathReason.FAILED, cause)
        record = record_of(message, JobState.FAILURE, failure=cause, queue=task.queue)
        listed = StatusUpdate(record, buried_in=task.queue, letter_only=True)
        await self._status_writer.write([listed])
        await burial.bury(self._broker, handler.lane.queue, letter)
        job = {"task_name": unsent.task, "task_id": unsent.id}
        template = "the error task %s[%s] became a dead letter: %s"
        logger.error(template, unsent.task, unsent.id, str(cause), extra=job)

    async def _is_first_failure(self, flow: Flow, step: Message) -> bool:
        if not self._store.keeps_records:  # then it is a chain, which fails in one place
            return True
        # In a group, another member can fail, however much later.
        ttl = UNFINISHED_TTL if flow.task is None or steps.fans_in(step) else self._kept_for
        terms = JoinTerms(1, 0, UNFINISHED_TTL, ttl)
        return (await self._store.join(first_failure_key(flow), step.id, b"", terms)).closed


def is_failure(result: Raw) -> bool:
    """Whether a TaskFailed stands in place of a member's result."""
    return bytes(result).startswith(_FAILURE_BEGINS)


def _as_value(job: str, failure: Failure, room: int) -> Raw:
    """Shorten the texts until the failure fits. The traceback goes first, and the type stays."""
    kind, message, traceback = failure.type, failure.message, failure.traceback
    while len(value := encode_failure(TaskFailed(job, kind, message, traceback))) > room:
        if traceback:
            traceback = _halved(failure.traceback, traceback)
        elif message:
            message = _halved(failure.message, message)
        else:
            break
    return value


def _halved(whole: str, now: str) -> str:
    return clip(whole, len(now) // 2) if len(now) > 2 * _LEAST_TEXT else ""
