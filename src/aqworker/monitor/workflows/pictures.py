"""From the id of any job to its picture."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from aqworker.client import following, outlines
from aqworker.config import names
from aqworker.drivers.outbox import Name
from aqworker.drivers.store import Space
from aqworker.formats import lineage, revocations
from aqworker.formats.message import Undecodable
from aqworker.formats.outline import Outline, decode_outline
from aqworker.formats.records import REVOKED, Record, has_failed
from aqworker.history import Jobs
from aqworker.monitor.workflows.boxes import UNDER_WAY, Box, BoxState, Picture
from aqworker.monitor.workflows.children import enqueued_by
from aqworker.monitor.workflows.journals import Journals
from aqworker.monitor.workflows.reading import Found, IsLost, Reading, box_of, box_of_job
from aqworker.monitor.workflows.steps import Steps
from aqworker.monitor.workflows.tallies import Tallies
from aqworker.workflows.generations import WAS_REVOKED, Generations

PATIENCE = 0.5
"""How many seconds one look spends on large groups and long journals."""

_QUEUES_SEARCHED_FOR = 5.0
_STEPS_REMEMBERED = 100
_RUNS_OPENED = 5

_NO_OUTLINE = (
    "The store has no outline of this workflow, so its other steps cannot be shown. "
    "The outline has expired or was too large to keep."
)
_OLD_RECORD = (
    "An earlier release sent this job, and kept no outline of workflows. "
    "If the job is part of one, the other steps cannot be shown."
)
_NO_JOURNAL = (
    "The job's journal is gone, and with it its steps, sleeps and waits. "
    "It is deleted when the job succeeds or is revoked."
)


class Pictures:
    def __init__(self, jobs: Jobs, is_lost: IsLost = lambda *_: False) -> None:
        self.tallies = Tallies()
        self._jobs, self._is_lost = jobs, is_lost
        self._journals = Journals()
        self._workflows: OrderedDict[str, str] = OrderedDict()
        """The workflows of the steps that had to be sought in the queues."""

    def reading(self, pages: Mapping[str, int] | None = None, patience: float = 0) -> Reading:
        self._jobs._client.require_store("the picture of a workflow")
        return Reading(self._jobs, pages or {}, patience, self._is_lost)

    async def draw(
        self, id: str, pages: Mapping[str, int] | None = None, patience: float = PATIENCE
    ) -> Picture | None:
        """Return None if the store knows no such job or workflow. `pages` go by windows' keys."""
        reading, picture = self.reading(pages, patience), Picture()
        job = await _find(reading, id)
        record = job.record or (await reading.record(id))
        picture.workflow_id = (record and record.workflow) or lineage.origin(id)
        outline = await _read_outline(reading, picture.workflow_id)
        if not (outline or record) and (workflow := await self._workflow_of_queued(id)):
            picture.workflow_id, outline = workflow, await _read_outline(reading, workflow)
        if outline:
            await self._add_workflow(reading, picture, picture.workflow_id, outline)
        elif record is None:
            return None
        else:
            await _add_without_outline(reading, picture, job, record)
        if job.record is not None:
            picture.job = box_of_job(job)
            await self._add_journal(reading, picture, job.record)
            await self._add_enqueued(reading, picture, job)
        await _add_actions(reading, picture, record)
        picture.is_partial, picture.notes = reading.is_partial, list(reading.notes)
        return picture

    async def _workflow_of_queued(self, id: str) -> str | None:
        """Until a worker starts a later step, only its message says where it belongs."""
        if id not in self._workflows:
            with contextlib.suppress(TimeoutError):
                record = await self._jobs.record(id, whole=False, timeout=_QUEUES_SEARCHED_FOR)
                if record and record.workflow:
                    self._workflows[id] = record.workflow
            if len(self._workflows) > _STEPS_REMEMBERED:
                self._workflows.popitem(last=False)
        return self._workflows.get(id)

    async def _add_workflow(
        self, reading: Reading, picture: Picture, id: str, outline: Outline
    ) -> None:
        picture.workflow = await self._workflow(reading, id, outline)
        picture.sent_at, picture.sent_by = outline.sent, outline.parent
        picture.is_run = outline.is_run

    async def _workflow(self, reading: Reading, id: str, outline: Outline) -> Box:
        steps = Steps(reading, self.tallies, id, outline)
        caller = await reading.find(outline.parent) if outline.is_run and outline.parent else None
        is_called_off = caller and caller.record and caller.record.failure == REVOKED
        box = await steps.read(bool(is_called_off) or await _is_revoked(reading, id))
        _mark_kept(box.walk(), steps.resumed_at)
        return box

    async def _add_journal(self, reading: Reading, picture: Picture, job: Record) -> None:
        if not job.journal:
            return
        try:
            picture.journal = await self._journals.view(reading, job)
        except Undecodable as error:
            reading.notes[f"The job's journal cannot be read, because {error}."] = None
            return
        if picture.journal is None:
            reading.notes[_NO_JOURNAL] = None
            return
        if lineage.generation(job.id):
            _mark_kept(picture.journal.steps, job.sent or 0)
        runs = [step for step in picture.journal.steps if step.workflow]
        runs.sort(key=lambda run: run.state is BoxState.SUCCEEDED)
        for rank, run in enumerate(runs):
            await self._add_work(reading, run, is_opened=rank < _RUNS_OPENED)

    async def _add_enqueued(self, reading: Reading, picture: Picture, job: Found) -> None:
        opened = 0
        for box in await enqueued_by(reading, job, picture.journal):
            if box.workflow is None or not (outline := await _read_outline(reading, box.workflow)):
                picture.enqueued.append(replace(box, workflow=None))
            elif (opened := opened + 1) <= _RUNS_OPENED:
                picture.enqueued.append(await self._workflow(reading, box.workflow, outline))
            else:
                picture.enqueued.append(box)

    async def _add_work(self, reading: Reading, run: Box, is_opened: bool) -> None:
        assert run.workflow is not None
        if outline := await _read_outline(reading, run.workflow):
            if is_opened:
                run.parts = [await self._workflow(reading, run.workflow, outline)]
            return
        # The work is one call, or its outline has expired.
        job = await reading.find(names.digest(run.workflow, 0))
        run.workflow, run.parts = None, [box_of_job(job)] if job.record else []


def _mark_kept(boxes: Iterable[Box], resumed_at: float) -> None:
    for box in boxes:
        is_before = box.ended_at is not None and box.ended_at < resumed_at
        box.is_kept = box.state is BoxState.SUCCEEDED and is_before


async def _find(reading: Reading, id: str) -> Found:
    job = await reading.find(id)
    if job.record is None and (staged := await following.look_up(reading.backend, id)):
        return Found(id, reading.slim(staged), [])
    return job


async def _read_outline(reading: Reading, id: str) -> Outline | None:
    """A workflow from a transaction has its outline in the outbox until a worker relays it."""
    try:
        if (outline := await outlines.read(reading.store, id)) or not reading.backend.outbox:
            return outline
        staged = await reading.backend.outbox.find(Name(Space.OUTLINE, id))
        return decode_outline(staged[0]) if staged else None
    except Undecodable as error:
        reading.notes[f"The workflow's outline cannot be read, because {error}."] = None
        return None


async def _add_without_outline(
    reading: Reading, picture: Picture, job: Found, record: Record
) -> None:
    picture.workflow_id = None
    picture.sent_at = record.sent
    is_run = lineage.origin(job.id) == names.digest(record.workflow, 0) and not record.is_chain
    if is_run or record.workflow is None:
        picture.sent_by, picture.is_run = record.parent, is_run
    elif not reading.notes:
        reading.notes[_NO_OUTLINE] = None
    if record.sent is None and record.at:
        reading.notes[_OLD_RECORD] = None
    stopped_by = job.record and job.record.stopped_by
    if stopped_by and (step := await reading.find(stopped_by.id)).record:
        parts = [box_of(step), box_of_job(job)]
        picture.workflow = Box("chain", record.task, box_of(job).state, job.id, parts=parts)


async def _add_actions(reading: Reading, picture: Picture, record: Record | None) -> None:
    if (whole := picture.whole) is None:
        return
    states = {whole.state, *whole.counts}
    is_stopped_chain = whole.state is BoxState.NEVER_RAN and record and has_failed(record)
    if BoxState.FAILED in states or is_stopped_chain:
        picture.not_resumable = await _why_not_resumable(reading, picture, record)
        if picture.not_resumable is None:
            picture.actions.append("resume")
    # The members and children of a failed job go on.
    leaves_work = picture.actions and (picture.workflow or whole.is_durable)
    if leaves_work or not states.isdisjoint({*UNDER_WAY, BoxState.UNKNOWN, BoxState.UNCOUNTED}):
        picture.actions.append("revoke")
    shown = [whole, *(picture.journal.steps if picture.journal else ())]
    boxes = (box for each in shown for box in each.walk())
    if any(BoxState.RUNNING in (box.state, *box.counts) for box in boxes):
        picture.actions.append("terminate")


async def _why_not_resumable(
    reading: Reading, picture: Picture, record: Record | None
) -> str | None:
    if picture.is_run:
        return "the work of a run is resumed with the job that has sent it"
    if id := picture.workflow_id:
        if await _is_revoked(reading, id):
            return WAS_REVOKED
        why = await Generations(reading.store, reading.settings).why_closed(id)
        # The reason may end in a step's error, which nothing has cleared of secrets.
        return why and why.partition(" (")[0].partition(": ")[0]
    keys = [revocations.of_work(record.journal)] if record and record.journal else []
    return WAS_REVOKED if keys and await reading.store.revoked_among(keys) else None


async def _is_revoked(reading: Reading, workflow: str) -> bool:
    return bool(await reading.store.revoked_among(revocations.of_workflow(workflow)))
