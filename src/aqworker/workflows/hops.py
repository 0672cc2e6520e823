"""Passing a result along its hops, as far as the next steps. Every part is safe to repeat."""

import contextlib
import time
from collections.abc import Callable

from msgspec import Raw
from msgspec.structs import replace

from aqworker.client import copies, following, outlines, refusals
from aqworker.client.dispatch import put_all
from aqworker.client.entries import UNFINISHED_TTL
from aqworker.client.status_writer import StatusUpdate, StatusWriter
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Lane, Outgoing
from aqworker.drivers.store import JoinTerms, Space
from aqworker.drivers.waitlists import Waiter
from aqworker.errors import InvalidArgument, ResultUnavailable, TooLargeForServer
from aqworker.flow_control.waiters import waiter_of
from aqworker.formats import lineage
from aqworker.formats.codec import too_large
from aqworker.formats.message import (
    Finish,
    Fork,
    Hop,
    Join,
    Message,
    Report,
    Start,
    Step,
    Undecodable,
    encode,
)
from aqworker.formats.records import ENQUEUED_STEP, REVOKED, Failure, Progress
from aqworker.runtime.timing import together
from aqworker.workflows import callers, steps
from aqworker.workflows.callers import Callers
from aqworker.workflows.generations import Generations
from aqworker.workflows.lifetimes import Lifetimes, is_at_risk

_Successor = Outgoing | Waiter


class _Stuck(Exception):
    """A step succeeded, but its result cannot be passed on."""


class Hops:
    def __init__(
        self,
        backend: Backend,
        status_writer: StatusWriter,
        settings: Settings,
        is_revoked: Callable[[str], bool],
    ) -> None:
        self._store = backend.store
        self._status_writer = status_writer
        self._is_revoked = is_revoked
        self._callers = Callers(backend, settings)
        self._generations = Generations(backend.store, settings)
        self._lifetimes = Lifetimes(backend.store, settings)
        self._max_size = settings.max_message_size
        self._kept_for = settings.result_expires

    async def follow(
        self, step: Message, result: Raw, hops: list[Hop], numbered: bool = False
    ) -> list[Outgoing] | Failure:
        """Return the messages that are to be sent, or why the workflow cannot go on.

        Keyed jobs are not returned: they are put in the store here, in the order of their group.
        `numbered` is for a sender that may publish them twice. Workers then drop second copies.
        """
        is_last = lineage.origin(step.id) == step.workflow
        try:
            while hops:
                hop, *hops = hops
                match hop:
                    case Step():
                        successors = await self._begin(step, result, [[hop, *hops]], numbered)
                        return await self._put_keyed(successors)
                    case Fork():
                        return await self._put_keyed(await self._fork(step, hop))
                    case Join():
                        result, hops = await self._join(step, hop, result) or (result, [])
                    case Finish() if self._is_revoked(hop.chain):
                        return REVOKED
                    case Finish():
                        result = hop.result or result
                        await self._finish(step, hop.chain, result)
                        step, is_last = steps.outside(step, hop.chain), hop.chain == step.workflow
                    case Report() if flow := callers.flow_of(step):
                        await self._callers.tell_result(flow, step, result)
                        is_last = True
        except (_Stuck, InvalidArgument, Undecodable) as error:
            return Failure("WorkflowError", str(error))
        if is_last:
            await outlines.end(self._store, step.workflow, self._kept_for)
        return []

    async def _begin(
        self, step: Message, result: Raw, routes: list[steps.Route], numbered: bool
    ) -> list[_Successor]:
        """Return the first step of each route, once the store will outlast their delays."""
        has_deadline = any(isinstance(r[0], Step) and r[0].message.expires for r in routes)
        is_resumed = has_deadline and await self._generations.is_resumed(step.flows or ())
        successors, at_risk = list[_Successor](), []
        for first, *hops in routes:
            if not isinstance(first, Step):
                raise _Stuck("a member of the group does not begin with a task")
            message, delay = begin_after(step, first, result, hops)
            if message.flows and (flow := callers.flow_of(step)):
                message.flows = [*message.flows[:-1], flow]
            if is_resumed:
                message.expires = None
            # Only between two plain steps can the broker put one message in the other's place.
            if numbered or step.keys or message.keys:
                message.copy = copies.new_copy_number()
            if len(body := encode(message)) > self._max_size:
                raise too_large(f"{message.task}: the message", len(body), self._max_size)
            outgoing = Outgoing(Lane(first.queue, first.track), body, delay)
            is_keyed = message.keys is not None and self._store.keeps_records
            successors.append(waiter_of(message, outgoing.carrying_on()) if is_keyed else outgoing)
            if is_at_risk(message, delay):
                at_risk.append((message, delay))
        await together([self._lifetimes.outlast(*each) for each in at_risk])
        return successors

    async def _put_keyed(self, successors: list[_Successor]) -> list[Outgoing]:
        """Return the others. Through the broker, several workers would put them in any order."""
        keyed = [each for each in successors if isinstance(each, Waiter)]
        try:
            await put_all(self._store, keyed)
        except TooLargeForServer as refusal:
            why = refusals.failure_of(refusal, "the message for the next step")
            raise _Stuck(why.message) from None
        return [each for each in successors if isinstance(each, Outgoing)]

    async def _fork(self, step: Message, fork: Fork) -> list[_Successor]:
        members = []
        for page in steps.page_ids(fork):
            routes = steps.decode_page(await self._take(page, "the group's members")).routes
            members += await self._begin(step, Raw(), routes, numbered=True)
        return members

    async def _join(self, step: Message, hop: Join, result: Raw) -> tuple[Raw, list[Hop]] | None:
        """If this result is the group's last, return all of them and the hops that follow."""
        if not (store := self._store).keeps_records:
            raise _Stuck("a fan-in needs a store, and this worker has none")
        terms = JoinTerms(hop.expected, self._max_size, UNFINISHED_TTL, self._kept_for)
        kept = b"" if hop.ignored else bytes(result)
        count = await store.join(hop.group, str(hop.index), kept, terms)
        if hop.shown:
            await self._show_progress(step, hop, count.members)
        if not count.closed:
            return None
        if count.size > self._max_size:
            size = count.size + count.members + 1
            raise too_large("the list of a group's results", size, self._max_size)
        if len(joined := await store.joined(hop.group)) != hop.expected:
            raise _Stuck("the store no longer has the group's results")
        gathering = steps.decode_gathering(await self._take(hop.group, "the group's results"))
        results = joined | {str(at): bytes(known) for at, known in gathering.known.items()}
        ordered = [results.get(str(at)) or b"null" for at in range(gathering.size)]
        return steps.as_list(ordered), await self._generations.current_hops(gathering.next)

    async def _take(self, id: str, what: str) -> bytes:
        """Read a part of the workflow, which from now on only a redelivery will need."""
        if (body := await self._store.read(id, Space.FAN_IN)) is None:
            raise _Stuck(f"the store no longer has {what}")
        await self._store.write([steps.fan_in_entry(id, body, self._kept_for, final=True)])
        return body

    async def _finish(self, step: Message, chain: str, result: Raw) -> None:
        if (flow := next((each for each in step.flows or () if each.id == chain), None)) is None:
            raise _Stuck("the step is not part of the chain that it ends")
        record = steps.success(await self._generations.current(flow), step, result)
        await self._status_writer.write([StatusUpdate(record, step.reply_to)])

    async def _show_progress(self, member: Message, hop: Join, done: int) -> None:
        """Once for each hundredth, so that a large group costs few writes."""
        total = hop.expected
        if 100 * done // max(1, total) == 100 * (done - 1) // max(1, total):
            return
        own = lineage.origin(member.id)
        chains = (flow for flow in member.flows or () if flow.task and flow.id != own)
        if (chain := next(chains, None)) is None:
            return
        id = (await self._generations.current(chain)).id
        with contextlib.suppress(ResultUnavailable):
            # A chain with no record failed long ago, and writing one would make it PENDING.
            record = await following.read(self._store, id)
            if record and record.step == ENQUEUED_STEP and not record.state.final:
                # A count that is complete, or has another total, is that of an earlier group.
                if (shown := record.progress) and shown.total == total != shown.done:
                    done = max(done, int(shown.done))
                record = replace(record, at=time.time(), progress=Progress(done, total))
                prolonged = max(0, await self._store.time_left(id) - UNFINISHED_TTL)
                await self._status_writer.write([StatusUpdate(record, member.reply_to, prolonged)])
                await self._lifetimes.keep_as_long_as(id, hop)


def begin_after(parent: Message, step: Step, result: Raw, hops: list[Hop]) -> tuple[Message, float]:
    """Like `steps.begin`, with what a step inherits from the one before it."""
    message, delay = steps.begin(step, result, hops, parent.id)
    message.headers, message.workflow = parent.headers, parent.workflow
    if not isinstance(step, Start):  # its first argument comes from the parent
        message.hidden |= parent.hidden
    return message, delay
