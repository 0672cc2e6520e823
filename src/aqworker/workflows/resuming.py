"""Going on from a failure: finding the dead letters of a job or a workflow, and replaying them."""

import functools
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from aqworker.client import Client, following, letter_notes
from aqworker.client.entries import Holder
from aqworker.client.following import KnownJob
from aqworker.client.letter_notes import LetterNote
from aqworker.config.settings import Settings
from aqworker.drivers.broker import DeadPage
from aqworker.drivers.store import Store
from aqworker.errors import NotResumable
from aqworker.formats import lineage
from aqworker.formats.message import Message
from aqworker.formats.records import JobState, Record, has_failed
from aqworker.runtime.timing import Backoff, together
from aqworker.workflows.generations import WAS_REVOKED, Generation, Generations
from aqworker.workflows.letter_reader import Letter, LetterReader
from aqworker.workflows.replaying import Replay, revocation_keys, revocations_among

_LETTER_DELAY = 5.0
"""A job reads as failed before its letter is stored. This is how long the letter is waited for."""


async def resume_job(client: Client, job: KnownJob) -> str:
    """Return the id of the job that continues a failed one. Raises NotResumable."""
    client.require_store("resume()")
    record = await _record_of(client, job)
    if record is not None and not has_failed(record):
        raise _not_failed(record)
    (new,) = await _Resumption(client, [job._replace(token=record.token) if record else job]).run()
    if new is None:
        raise _unknown_failure(job.id)
    return new


async def resume_members(client: Client, jobs: Sequence[KnownJob]) -> list[str | None]:
    """Like `resume_job`, for each member of a group that has failed. The others get None."""
    client.require_store("resume()")
    records = await together([_record_of(client, job) for job in jobs])
    for record in filter(None, records):
        if record.state is JobState.REVOKED and not has_failed(record):
            raise _not_failed(record)
    failed = [job for job, r in zip(jobs, records, strict=True) if r is None or has_failed(r)]
    new = dict(
        zip((job.id for job in failed), await _Resumption(client, failed).run(), strict=True)
    )
    for record in filter(None, records):
        if has_failed(record) and new[record.id] is None:
            raise _unknown_failure(record.id)
    if not any(new.values()):
        raise NotResumable("no member of the group has failed")
    return [new.get(job.id) for job in jobs]


async def resume_run(client: Client, id: str) -> None:
    """Resume whatever has failed in the work of a `run`, and has not been replayed since."""
    now = await Generations(client.session().backend.store, client.settings).read(id)
    if now is None:
        raise _unknown_failure(id)
    failed = lineage.with_generation(id, now.number if now.has_failed else now.number - 1)
    await _Resumption(client, [KnownJob(failed, "")]).run()


async def continuation(
    store: Store, settings: Settings, id: str, token: str | None
) -> Holder | None:
    """Return the newest job that continues this one, or None if it has not been resumed."""
    origin = lineage.origin(id)
    if not token and (now := await Generations(store, settings).read(origin)):
        is_resumed = now.number > lineage.generation(id)
        return Holder(lineage.with_generation(origin, now.number), "") if is_resumed else None
    newest = None
    while (note := await letter_notes.read(store, id, token)) and note.successor:
        id, token = newest = Holder(note.successor, "")
    return newest


class _Failure(NamedTuple):
    """What the store says of a failed job at one moment."""

    notes: Sequence[LetterNote]
    """Of the job's own letter, or else of the letters of its workflow's steps."""
    successor: str | None
    generations: Mapping[str, Generation] = {}


class _Resumption:
    """Sends nothing until it has found every letter, since a workflow needs all of its steps."""

    def __init__(self, client: Client, jobs: Sequence[KnownJob]) -> None:
        self._client, self._jobs = client, jobs
        self._store = client.session().backend.store
        self._generations = Generations(self._store, client.settings)

    async def run(self) -> list[str | None]:
        """Return each job's successor, or None if the store knows of no failure."""
        failures = await self._look()
        # The first round also removes any letter that a replay has sent and then left behind.
        wanted = [note for failure in failures for note in failure.notes]
        while wanted:
            found = await self._await_letters(wanted)
            await self._replay(await self._look(), found)
            failures = await self._look()
            wanted = [note for failure in failures for note in failure.notes if not note.successor]
        return [failure.successor for failure in failures]

    async def _look(self) -> list[_Failure]:
        return await together([self._look_at(job) for job in self._jobs])

    async def _look_at(self, job: KnownJob) -> _Failure:
        origin, number = lineage.origin(job.id), lineage.generation(job.id)
        if own := await letter_notes.read(self._store, job.id, job.token):
            if not (own.successor or own.token):
                await self._refuse_if_closed(job.id)
            return _Failure([own], own.successor or None)
        now = None if job.token else await self._generations.read(origin)
        if now is None or now < Generation(number, has_failed=True):
            return _Failure([], None)
        successor = lineage.with_generation(origin, number + 1) if now.number > number else None
        if now > Generation(number + 1, has_failed=False):  # what has failed now is a later job
            return _Failure([], successor)
        await self._refuse_if_closed(job.id)
        steps = await self._generations.failed_steps(origin)
        return _Failure(
            await together([self._note_of(id) for id in steps]), successor, {origin: now}
        )

    async def _refuse_if_closed(self, id: str) -> None:
        if why := await self._generations.why_closed(lineage.origin(id)):
            raise NotResumable(f"the workflow {id!r} cannot go on, because {why}")

    async def _note_of(self, step: str) -> LetterNote:
        if (note := await letter_notes.read(self._store, step, "")) is None:
            raise NotResumable(f"the dead letter of the step {step!r} has expired")
        return note

    async def _await_letters(self, notes: Sequence[LetterNote]) -> set[Holder]:
        found = set[Holder]()
        # A note's time is by a worker's clock, which may be ahead of this one.
        deadline = min(max(note.at for note in notes), time.time()) + _LETTER_DELAY
        async for _ in Backoff():
            is_last_try = time.time() > deadline
            found |= await self._search(notes)
            lacking = [note for note in notes if not (note.successor or _job(note) in found)]
            again = await together([letter_notes.read(self._store, *_job(n)) for n in lacking])
            if not (notes := [note for note in again if note and not note.successor]):
                break  # someone else may have replayed some
            if is_last_try:
                raise NotResumable(
                    f"job {notes[0].id!r} has no dead letter in the queue {notes[0].queue!r}: it "
                    "was discarded or has expired, or its worker has yet to store it"
                )
        return found

    async def _search(self, notes: Sequence[LetterNote]) -> set[Holder]:
        found, keys = set[Holder](), set[str]()
        by_job = {_job(note): note for note in notes}

        async def look(queue: str, page: DeadPage, letters: Sequence[Letter]) -> None:
            for _, failed in letters:
                found.add(job := _job(failed))
                if not by_job[job].successor:
                    keys.update(revocation_keys(failed, by_job[job]))

        await self._read(notes, look)
        if await revocations_among(self._store, keys):
            raise NotResumable(f"the job cannot go on, because {WAS_REVOKED}")
        return found

    async def _replay(self, failures: Sequence[_Failure], found: set[Holder]) -> None:
        replay = Replay(self._client, {k: v for f in failures for k, v in f.generations.items()})

        async def send(queue: str, page: DeadPage, letters: Sequence[Letter]) -> None:
            for outcome in await replay.send(queue, page, letters):
                if isinstance(outcome, NotResumable):
                    raise outcome

        # All at once, or steps that fail again between two pages could keep putting it off.
        for failure in failures:
            for flow in failure.generations:
                resent = [note.id for note in failure.notes if _job(note) in found]
                await self._generations.note_resent(flow, resent)
        await self._read([n for each in failures for n in each.notes if _job(n) in found], send)

    async def _read(
        self,
        notes: Iterable[LetterNote],
        on_letters: Callable[[str, DeadPage, Sequence[Letter]], Awaitable[None]],
    ) -> None:
        for queue, wanted in _by_queue(notes).items():
            expected = [job for job, note in wanted.items() if not note.successor]
            reader = LetterReader.of(self._client, queue)
            await reader.search(wanted, expected, functools.partial(on_letters, queue))


async def _record_of(client: Client, job: KnownJob) -> Record | None:
    record = await following.look_up(client.session().backend, job.id, job.token)
    return record if record and job.token in (None, record.token) else None


def _not_failed(record: Record) -> NotResumable:
    endings = {JobState.SUCCESS: "it has succeeded", JobState.REVOKED: "it was revoked or purged"}
    why = endings.get(record.state, f"it has not ended, and is {record.state}")
    return NotResumable(f"job {record.id!r} cannot be resumed, because {why}")


def _unknown_failure(id: str) -> NotResumable:
    return NotResumable(
        f"the store knows of no dead letter of job {id!r}: it has not failed, its letter has "
        "expired, or its task keeps no result. If app.dead_letters has the letter, replay that"
    )


def _job(job: LetterNote | Message) -> Holder:
    return Holder(job.id, job.token)


def _by_queue(notes: Iterable[LetterNote]) -> dict[str, dict[Holder, LetterNote]]:
    queues: dict[str, dict[Holder, LetterNote]] = defaultdict(dict)
    for note in notes:
        queues[note.queue][_job(note)] = note
    return queues
