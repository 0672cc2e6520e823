"""Sending dead letters again, each as a job that goes on where the failed one stopped.

A replay can be repeated, or cut short, at any point. The new job's id follows from the old one, and
a worker drops any second copy of its message. A letter is removed only once its job has been sent.
"""

import hashlib
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import compress
from typing import NamedTuple

from msgspec.structs import replace

from aqworker.client import Client, copies, entries, following, history, lanes, letter_notes
from aqworker.client.journal_endings import UNFINISHED_JOURNAL_TTL
from aqworker.client.letter_notes import LetterNote
from aqworker.client.plans import Draft, Plan
from aqworker.client.prepare import promised_record
from aqworker.config import names
from aqworker.drivers.broker import DeadPage
from aqworker.drivers.journals import JournalWriter
from aqworker.drivers.store import Entry, Store
from aqworker.errors import EnqueueFailed, NotResumable
from aqworker.formats import journal, lineage, message, revocations
from aqworker.formats.message import Flow, Keys, Message, Step
from aqworker.formats.records import REVOKED, JobState, Record
from aqworker.runtime.batching import in_batches
from aqworker.runtime.timing import together
from aqworker.workflows import steps
from aqworker.workflows.generations import (
    WAS_REVOKED,
    Generation,
    Generations,
    error_task_in_generation,
    step_in_generation,
)
from aqworker.workflows.letter_reader import Letter


class _Successor(NamedTuple):
    letter: Letter
    draft: Draft
    was_sent: bool
    """By an earlier replay, or by one that runs beside this one."""


class Replay:
    """Replays letters that were all stored before it began, and renews each workflow only once.

    If a replayed step fails again meanwhile, its workflow therefore stays failed.
    """

    def __init__(self, client: Client, known: Mapping[str, Generation] | None = None) -> None:
        self._client = client
        self._store = client.session().backend.store
        self._generations = Generations(self._store, client.settings)
        self._known = dict(known or {})

    async def send(
        self, queue: str, page: DeadPage, letters: Sequence[Letter]
    ) -> list[Draft | NotResumable]:
        """Return for each letter its new job, or why the letter stays."""
        if not letters:
            return []
        failed = [letter.message for letter in letters]
        await self._read_generations(failed)
        notes = await together([letter_notes.read(self._store, m.id, m.token) for m in failed])
        keys = {key for each in zip(failed, notes, strict=True) for key in revocation_keys(*each)}
        revoked = await revocations_among(self._store, keys)
        pairs = zip(letters, notes, strict=True)
        prepared = await together([self._prepare(*each, queue, revoked) for each in pairs])
        jobs = [each for each in prepared if isinstance(each, _Successor)]
        unsent = [job.draft for job in jobs if not job.was_sent]
        await self._renew([job for job in jobs if not job.was_sent])
        for draft in unsent:
            self._rename(draft.message)
        try:
            await self._client.send(Plan(unsent), deferrable=False)
        except EnqueueFailed as error:
            accepted = set(error.accepted)
            await self._remove(page, [job for job in jobs if job.draft.message.id in accepted])
            raise
        await self._remove(page, jobs)
        return [each.draft if isinstance(each, _Successor) else each for each in prepared]

    async def _read_generations(self, failed: Sequence[Message]) -> None:
        """This precedes `_was_sent`, so a second failure is never mistaken for the letter's own."""
        unknown = {
            f.id: step for step in failed for f in _ended_by(step) if f.id not in self._known
        }
        found = await together([self._generations.read(flow) for flow in unknown])
        for (flow, step), stored in zip(unknown.items(), found, strict=True):
            self._known[flow] = stored or Generation(_generation_in(step, flow), has_failed=True)

    async def _prepare(
        self, letter: Letter, note: LetterNote | None, queue: str, revoked: Set[str]
    ) -> _Successor | NotResumable:
        """Give the new job the old one's journal, and its place in its workflows."""
        old = letter.message
        draft = _draft(old, queue, self._client.settings._priority_range(queue))
        new = draft.message
        new.journal = _journal_of(old, note)
        if await self._was_sent(new, note):
            return _Successor(letter, draft, was_sent=True)
        if new.journal and revocations.of_work(new.journal) in revoked:
            return NotResumable(f"job {old.id!r} cannot be resumed, because {WAS_REVOKED}")
        # Someone else's replay of the job may have ended just now, and the journal with it.
        if not await self._take_journal(old, new) and not await self._was_sent(new, note):
            return NotResumable(
                f"the journal of job {old.id!r} is no longer kept, so its finished steps would run "
                "again. Enqueue the task anew if that is what you want"
            )
        if await self._can_go_on(old, revoked):
            new.flows, new.next, new.horizon = old.flows, old.next, old.horizon
        if self._store.keeps_records:
            new.copy = copies.new_copy_number()
        return _Successor(letter, draft, was_sent=False)

    async def _was_sent(self, new: Message, note: LetterNote | None) -> bool:
        is_noted = note is not None and note.successor == new.id
        return is_noted or await copies.has_other_copy(self._store, new)

    async def _take_journal(self, old: Message, new: Message) -> bool:
        """Return False if the job had a journal, and has lost it."""
        journals, key = self._store.journals, new.journal or journal.key_of(old)
        if (head := await journals.head(key)) is None or (new.journal and not head.job):
            return not new.journal
        new.journal, owner = key, journal.job_name(old)
        if not head.job:  # it holds signals that the job never got as far as waiting for
            await journals.open(
                key, JournalWriter(owner, 0, 0, ""), UNFINISHED_JOURNAL_TTL, create=True
            )
        return await journals.hand_over(key, owner, journal.job_name(new), UNFINISHED_JOURNAL_TTL)

    async def _can_go_on(self, step: Message, revoked: Set[str]) -> bool:
        """Otherwise the step runs alone."""
        if not step.flows or steps.failure_is_taken(step):
            return False
        if await self._generations.why_closed(step.flows[0].id):
            return False
        if revoked.isdisjoint(revocation_keys(step)) and not await self._reads_as_revoked(step):
            return True
        await self._generations.close([flow.id for flow in _ended_by(step)], WAS_REVOKED)
        return False

    async def _reads_as_revoked(self, step: Message) -> bool:
        """A revocation lapses sooner than the record of the chain that it has ended."""
        chains = [flow.id for flow in _ended_by(step) if flow.task is not None]
        ids = [lineage.with_generation(id, self._known[id].number) for id in chains]
        records = [await following.read(self._store, id) for id in ids]
        return any(r and r.state is JobState.REVOKED and r.failure == REVOKED for r in records)

    async def _renew(self, resent: Sequence[_Successor]) -> None:
        """Start a new generation of each workflow whose last failed steps are about to be sent."""
        flows, by_flow = [], defaultdict[str, set[str]](set)
        first_steps: dict[str, Message] = {}
        for job in resent:
            for flow in _ended_by(job.draft.message):
                flows.append(flow)
                first_steps[flow.id] = job.draft.message
                by_flow[flow.id].add(job.letter.message.id)
        whole = await together([self._generations.note_resent(*each) for each in by_flow.items()])
        failed = [id for id in compress(by_flow, whole) if self._known[id].has_failed]
        closed = await together([self._generations.why_closed(id) for id in failed])
        renewed = {
            id: Generation(self._known[id].number + 1, has_failed=False)
            for id, why in zip(failed, closed, strict=True)
            if why is None
        }
        chains = {flow.id: flow for flow in flows if flow.id in renewed and flow.task is not None}
        records = [
            _pending(flow, renewed[id].number, first_steps[id]) for id, flow in chains.items()
        ]
        # How long the steps that are left will wait is not known here, so allow for the longest.
        is_listed = self._client.settings.history
        rows = [entries.of_record(each, 0, UNFINISHED_JOURNAL_TTL, is_listed) for each in records]
        await self._store.write_in_batches(rows)
        await self._generations.write(renewed)
        self._known |= renewed

    def _rename(self, step: Message) -> None:
        """Put in the ids of the new generations, which no worker looks up along a plain chain."""
        later = [hop for hop in step.next or () if isinstance(hop, Step)]
        for hop in later:
            hop.message.expires = None
            if now := self._known.get(lineage.origin(hop.message.id)):
                hop.message = step_in_generation(hop.message, now.number)
        if self._store.keeps_records:  # where a failing step looks the error task's id up
            return
        for each in (step, *(hop.message for hop in later)):
            for flow in each.flows or ():
                if now := self._known.get(flow.id):
                    flow.on_error = error_task_in_generation(flow, now.number)

    async def _remove(self, page: DeadPage, sent: Sequence[_Successor]) -> None:
        kept_for, notes = self._client.settings.dead_letter_expires, list[Entry]()
        for letter, new, _ in sent:
            notes += letter_notes.of_replay(letter.message, new.message, new.lane.queue, kept_for)
        await self._store.write_in_batches(notes)
        if sent:
            await page.remove([job.letter.buried for job in sent])
            failed = [job.letter.message for job in sent]
            with history.may_stay():
                await history.release(self._store, [entries.Holder(m.id, m.token) for m in failed])


def revocation_keys(failed: Message, note: LetterNote | None = None) -> set[str]:
    """Return the keys that would revoke a job's successor together with its workflows or work."""
    successor = replace(failed, id=_successor_id(failed), journal=_journal_of(failed, note))
    if successor.flows:
        return set(revocations.covering(successor))
    return {revocations.of_work(successor.journal)} if successor.journal else set()


async def revocations_among(store: Store, keys: Iterable[str]) -> set[str]:
    found = set[str]()
    for batch in in_batches(list(keys)):
        found |= await store.revoked_among(batch)
    return found


def _journal_of(failed: Message, note: LetterNote | None) -> str:
    return failed.journal or (note.journal if note else "")


def _ended_by(step: Message) -> list[Flow]:
    return [flow for flow in steps.up_to_catch(step.flows or ()) if not flow.catch]


def _successor_id(old: Message) -> str:
    """An id that a sender has chosen may be used again, so it says too little."""
    if lineage.is_generated(old.id) and not old.token:
        return lineage.with_generation(old.id, lineage.generation(old.id) + 1)
    arguments = hashlib.sha256(b"%b%b" % (bytes(old.args), bytes(old.kwargs))).hexdigest()
    return lineage.with_generation(names.digest(old.token, old.id, old.sent, arguments), 1)


def _generation_in(step: Message, flow: str) -> int:
    """For a workflow of which the store knows nothing, the id of its last step tells."""
    ids = [step.id, *(hop.message.id for hop in step.next or () if isinstance(hop, Step))]
    return max((lineage.generation(id) for id in ids if lineage.origin(id) == flow), default=0)


def _pending(chain: Flow, number: int, step: Message) -> Record:
    id = lineage.with_generation(chain.id, number)
    last = Message(message.VERSION, id=id, task=chain.task or "", flows=[chain])
    last.workflow, last.sent = step.workflow, step.sent
    later = (hop for hop in step.next or () if isinstance(hop, Step))
    queues = (hop.queue for hop in later if lineage.origin(hop.message.id) == chain.id)
    return promised_record(last, next(queues, None))


def _draft(old: Message, queue: str, priorities: range) -> Draft:
    new = Message(
        v=message.VERSION,
        id=_successor_id(old),
        task=old.task,
        args=old.args,
        kwargs=old.kwargs,
        sent=time.time(),
        stamps=old.stamps,
        tracked=old.tracked,
        priority=max(priorities[0], min(old.priority, priorities[-1])),
        limit_key=old.limit_key,
        keys=old.keys and Keys(old.keys.ordered_by, old.keys.fair_by),
        workflow=old.workflow,
        root=old.root,
        parent=old.parent,
        depth=old.depth,
        hidden=old.hidden,
        headers=old.headers,
        time_limit=old.time_limit,
        soft_time_limit=old.soft_time_limit,
        foreign=old.foreign,
        memo=old.memo,
    )
    return Draft(new, lanes.lane(queue, lanes.INLINE, new.priority))
