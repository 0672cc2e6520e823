"""Moving a workflow on, once one of its steps has a final record. Every part is safe to repeat."""

import contextlib
import logging
import time
from collections.abc import Callable

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from aqworker.client import burial, following, refusals
from aqworker.client.entries import UNFINISHED_TTL
from aqworker.client.status_writer import StatusUpdate, StatusWriter
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Lane, Outgoing
from aqworker.drivers.store import JoinTerms, Space
from aqworker.errors import InvalidArgument, PermanentRefusal, ResultUnavailable
from aqworker.formats.codec import too_large
from aqworker.formats.message import Flow, Hop, Join, Message, Step, Undecodable, encode
from aqworker.formats.records import ENQUEUED_STEP, DeathReason, Failure, Progress
from aqworker.workflows import steps

logger = logging.getLogger("aqworker")


class _Stuck(Exception):
    """A step succeeded, but its result cannot be passed on."""


class Workflows:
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
        self._max_size = settings.max_message_size
        self._kept_for = settings.result_expires

    async def advance(self, step: Message, result: Raw) -> list[Outgoing] | Failure:
        """Return the messages that follow a step's success, or why its workflow cannot go on."""
        hops = step.next or []
        try:
            while hops:
                if isinstance(hop := hops[0], Step):
                    return [self._outgoing(hop, result, hops[1:], step)]
                if (gathered := await self._join(step, hop, result)) is None:
                    break
                result, hops = gathered
        except (_Stuck, InvalidArgument, Undecodable) as error:
            return Failure("WorkflowError", str(error))
        return []

    async def fail(self, step: Message, failure: Failure) -> None:
        """End every workflow that a step is part of."""
        for flow in step.flows or ():
            await self.send_error_task(flow, step, failure)
            if flow.task is not None and flow.id != step.id:
                record = steps.ending(flow, failure, self._is_revoked(flow.id), step.hidden)
                status = StatusUpdate(record, step.reply_to, others_wait=_fans_in(step))
                await self._status_writer.write([status])

    async def _join(self, message: Message, hop: Join, result: Raw) -> tuple[Raw, list[Hop]] | None:
        """If this result is the group's last, return all of them and the hops that follow."""
        if not (store := self._store).keeps_records:
            raise _Stuck("a fan-in needs a store, and this worker has none")
        closed, count, size = await store.join(
            hop.group, str(hop.index), bytes(result), self._terms(hop.expected)
        )
        if hop.shown:
            await self._show_progress(message, count, hop.expected)
        if not closed:
            return None
        if size > self._max_size:
            raise too_large("the list of a group's results", size + count + 1, self._max_size)
        body, joined = await store.read(hop.group, Space.FAN_IN), await store.joined(hop.group)
        if body is None or len(joined) != hop.expected:
            raise _Stuck("the store no longer has the group's results")
        await store.write([steps.fan_in_entry(hop.group, body, self._kept_for, final=True)])
        gathering = steps.decode_gathering(body)
        results = joined | {str(at): bytes(known) for at, known in gathering.known.items()}
        ordered = [results.get(str(at), b"null") for at in range(gathering.size)]
        return steps.as_list(ordered), gathering.next

    async def _show_progress(self, member: Message, done: int, total: int) -> None:
        """Once for each hundredth, so that a large group costs few writes."""
        if 100 * done // max(1, total) == 100 * (done - 1) // max(1, total):
            return
        chains = (flow.id for flow in member.flows or () if flow.task and flow.id != member.id)
        if (chain := next(chains, None)) is None:
            return
        with contextlib.suppress(ResultUnavailable):
            # A chain with no record failed long ago, and writing one would make it PENDING.
            record = await following.read(self._store, chain)
            if record and record.step == ENQUEUED_STEP and not record.state.final:
                done = max(done, int(record.progress.done) if record.progress else 0)
                record = replace(record, at=time.time(), progress=Progress(done, total))
                await self._status_writer.write([StatusUpdate(record, member.reply_to)])

    async def send_error_task(self, flow: Flow, step: Message, failure: Failure) -> None:
        """Send the workflow's error task, if it has one and this is its first failure."""
        if flow.on_error is None or not await self._is_first_failure(flow, step):
            return
        for told in (failure, failure.brief()):
            report = steps.StepFailure(flow.id, step.id, step.task, *msgspec.structs.astuple(told))
            handler = self._outgoing(flow.on_error, Raw(encode(report)), [], step, bounded=False)
            try:
                await self._broker.publish_all([handler])
                return
            except PermanentRefusal as refusal:
                cause = refusals.failure_of(refusal, "the error task")
        unsent = flow.on_error.message
        letter = burial.new_letter(unsent.id, unsent, handler.body, DeathReason.FAILED, cause)
        await burial.bury(self._broker, handler.lane.queue, letter)
        job = {"task_name": unsent.task, "task_id": unsent.id}
        template = "the error task %s[%s] became a dead letter: %s"
        logger.error(template, unsent.task, unsent.id, str(cause), extra=job)

    async def _is_first_failure(self, flow: Flow, step: Message) -> bool:
        if not self._store.keeps_records:  # then it is a chain, which fails in one place
            return True
        terms = self._terms(1)
        if flow.task is None or _fans_in(step):  # then another member can fail, however much later
            terms = terms._replace(closed_ttl=UNFINISHED_TTL)
        return (await self._store.join(f"{flow.id}:error", step.id, b"", terms)).closed

    def _outgoing(
        self, step: Step, argument: Raw, hops: list[Hop], parent: Message, bounded: bool = True
    ) -> Outgoing:
        message, delay = steps.begin(step, argument, hops, parent.id)
        message.headers = parent.headers
        message.hidden |= parent.hidden  # its first argument is the parent's result
        if len(body := encode(message)) > self._max_size and bounded:
            raise too_large(f"{message.task}: the message", len(body), self._max_size)
        return Outgoing(Lane(step.queue, step.track), body, delay)

    def _terms(self, expected: int) -> JoinTerms:
        return JoinTerms(expected, self._max_size, UNFINISHED_TTL, self._kept_for)


def _fans_in(step: Message) -> bool:
    return any(isinstance(hop, Join) for hop in step.next or ())
