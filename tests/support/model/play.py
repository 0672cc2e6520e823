"""Take a scenario's steps against real workers, and compare each round with the model.

The first round sends the work. The second mends every fatal trouble, and resumes what had failed.
"""

import asyncio
import contextlib
import re
from collections import Counter

from aqworker import (
    GroupJob,
    NotTerminated,
    Settings,
    SignalRefused,
    TaskFailed,
    TaskRevoked,
)
from tests.support.model import histories, tasks
from tests.support.model import scripts as s
from tests.support.model.crew import Crew
from tests.support.model.endings import REVOKED, Failure, Model, Success
from tests.support.model.ledger import Ledger
from tests.support.model.tasks import app

_PATIENCE = 150
"""The seconds that one step may take, or a round after its last step. A job gets half."""


async def play(scenario, folder):
    """Raise AssertionError, with the seed and the steps, if the product and the model disagree."""
    conf = {"broker_url": f"sqlite:///{folder}/queue.db"}
    conf |= dict.fromkeys(("broker_connection_timeout", "worker_cancel_timeout"), _PATIENCE)
    app.conf.update(**vars(Settings()) | conf)
    crew = Crew(scenario, folder, conf)
    try:
        async with asyncio.timeout(_PATIENCE) as deadline:
            return await _Play(scenario, str(folder), crew, deadline).both_rounds()
    except BaseException as error:
        error.add_note(f"{scenario}\nThe ledger and the queue's file are in {folder}")
        raise
    finally:
        await crew.abandon()
        await app.close()


class _Play:
    def __init__(self, scenario, folder, crew, deadline):
        self._deadline = deadline
        self._scenario, self._folder, self._crew = scenario, folder, crew
        self._ledger, self._sent = Ledger(folder), scenario.sent
        self._signals = [step for step in scenario.rounds[0] if isinstance(step, s.Signal)]
        self._model = Model({step.name for step in self._signals})
        self._histories = []
        self._handles = {}
        self._live = {}
        """The jobs of this round. A call that was merged into another's job is not among them."""
        self._revoked = set()
        """The ids of their handles."""
        self._failed = set()
        self._refused = []
        self._seen = {}
        """The final state that each id has had."""
        self._dead = set()
        self._copied = set()

    async def both_rounds(self):
        tasks.save(self._scenario, self._folder)
        self._ledger.note("begun")
        await self._round(self._scenario.rounds[0], since=0)
        since = len(self._ledger.read())
        tasks.mend(self._folder)
        self._model.mend()
        self._ledger.note("mended")
        self._live = {}
        if self._failed:
            await self._round(self._scenario.rounds[1], since)
        return sum(len(history.all_runs) for history in self._histories)

    async def _round(self, steps, since):
        await self._crew.start()
        async with asyncio.TaskGroup() as self._background:
            for step in steps:
                await self._take(step)
                self._deadline.reschedule(asyncio.get_running_loop().time() + _PATIENCE)
        endings = {job: await self._ending(job, handle) for job, handle in self._live.items()}
        await self._drain()
        history = histories.History(self._scenario, self._ledger.read()[since:])
        breaches = [*histories.breaches(history, self._histories)]
        breaches += self._wrong_endings(endings)
        breaches += self._wrong_runs(history)
        breaches += await self._wrong_letters(history)
        assert not breaches, "\n".join(breaches)
        for handle in self._handles.values():
            await self._is_final(handle)
        self._histories.append(history)
        failed = (job for job, ending in endings.items() if isinstance(ending, Failure))
        self._failed = {job for job in failed if not self._is_revoked(job)}

    async def _drain(self):
        """Counts are not read at one instant, so they prove rest only once no worker runs."""
        while True:
            while await self._backlog():
                await asyncio.sleep(0.02)
            await self._crew.stop()
            if not await self._backlog():
                return
            await self._crew.start()

    async def _backlog(self):
        counts = (await app.queues.stats(*s.QUEUES)).values()
        return sum(each.ready + each.unacked + each.delayed + each.waiting for each in counts)

    # The steps

    async def _take(self, step):
        match step:
            case s.Send():
                await self._send(step.job, step.work)
            case s.Signal():
                await self._signal(step)
            case s.Revoke():
                await self._revoke(step.job, step.terminate)
            case s.Resume() if step.job in self._failed:
                await self._resume(step.job, step.by_letter)
            case s.Pause():
                if (await app.queues.pause(step.queue)).confirmed:
                    self._ledger.note("paused", step.queue)
            case s.Unpause():
                self._ledger.note("unpausing", step.queue)
                await app.queues.resume(step.queue)
            case s.Replace():
                self._background.create_task(self._crew.replace(step.worker, step.how))
            case s.Linger():
                for _ in range(50):
                    if not self._ledger.has_started(step.call):
                        await asyncio.sleep(0.003)

    async def _send(self, job, work):
        key = isinstance(work, s.Call) and histories.shared_key(work)
        rivals = [j for j in self._live if key and self._shares(j, key)]
        ended = [j for j in rivals if await self._is_final(self._live[j])]
        self._ledger.note("sending", job, "first")
        handle = self._handles[job] = await tasks.build(work, self._folder).enqueue()
        holder = next((j for j in rivals if self._live[j].id == handle.id), None)
        assert holder not in ended, f"job {job} was merged into job {holder}, which had ended"
        if holder is None and key and work.unique:
            for each in rivals:
                assert await self._is_final(self._live[each]), f"job {each} lost its unique key"
        if holder is not None and work.debounce:  # the last call's arguments win
            del self._live[holder]
        if holder is None or work.debounce:
            self._live[job] = handle

    def _shares(self, job, key):
        return isinstance(work := self._sent[job], s.Call) and histories.shared_key(work) == key

    async def _signal(self, step):
        try:
            await self._handles[step.job].signal(step.name, step.name)
        except SignalRefused:  # the job has ended. If it has not, it now never will
            self._refused.append(step)

    async def _revoke(self, job, terminate):
        handle = self._handles[job]
        job = next(j for j, each in self._live.items() if _id(each) == _id(handle))
        self._revoked.add(_id(handle))
        self._ledger.note("revoking", job, terminate)
        with contextlib.suppress(NotTerminated):  # a worker was slow to answer
            await handle.revoke(terminate=terminate)
        if await self._is_final(handle) and self._seen.get(_id(handle)) == "REVOKED":
            self._ledger.note("reads as revoked", job)
        if not (await app.control.ping()).missing:  # workers hear commands in order
            self._ledger.note("all know of the revocation", job)

    async def _resume(self, job, by_letter):
        handle, work = self._handles[job], self._sent[job]
        self._ledger.note("sending", job, "again")
        if by_letter and isinstance(work, s.Call):
            (replayed,) = await app.dead_letters.replay(handle.id)
            assert (await handle.resume()).id == replayed.id
        self._handles[job] = self._live[job] = await handle.resume()
        for step in [each for each in self._refused if each.job == job]:
            await handle.signal(step.name, step.name)  # to the old id

    # What the product reports

    def _is_revoked(self, job):
        return _id(self._handles[job]) in self._revoked

    async def _is_final(self, handle):
        if isinstance(handle, GroupJob):
            return all([await self._is_final(each) for each in handle.members])
        state = (await handle.status()).state
        before = self._seen.get(handle.id, state)
        assert state == before, f"the final state of {handle} changed from {before} to {state}"
        if state.final:
            self._seen[handle.id] = state
        return state.final

    async def _ending(self, job, handle):
        try:
            ending = Success(tasks.plain(await handle.result(_PATIENCE / 2)))
        except TimeoutError:
            raise AssertionError(f"job {job} has not ended: {await handle.status()}") from None
        except TaskRevoked:
            ending = REVOKED
        except TaskFailed as error:
            culprits = frozenset(re.findall(r"\bc\d+\b", error.message))
            ending = REVOKED if tasks.plain(error) == REVOKED else Failure(culprits)
        await self._is_final(handle)
        return ending

    def _wrong_endings(self, endings):
        for job, ending in endings.items():
            expected = self._model.ending(self._sent[job])
            if not _fits(ending, expected, self._is_revoked(job)):
                yield f"job {job} ended with {ending}, and not with {expected}"

    def _wrong_runs(self, history):
        ran, due = history.runs.keys(), self._model.ran.keys()
        yield from (f"{name} never ran" for name in due - ran - self._called_off())
        yield from (f"{name} should not have run" for name in ran - due - self._called_off())

    async def _wrong_letters(self, history):
        """Each call that has failed has one letter, until it is resumed."""
        letters = await app.dead_letters.list(limit=None)
        found = Counter(letter.arguments()[0][-1] for letter in letters)
        self._dead -= self._model.ran.keys()
        self._dead |= {name for name, end in self._model.ran.items() if isinstance(end, Failure)}
        self._copied |= history.copied
        return [
            f"{name} has {found[name]} dead letters"
            for name in (found.keys() | self._dead) - self._called_off()
            if found[name] != (name in self._dead) and not (found[name] and name in self._copied)
        ]

    def _called_off(self):
        """How far these calls get depends on when the revocation comes."""
        revoked = (self._sent[job] for job in self._handles if self._is_revoked(job))
        return {call.name for work in revoked for call in s.calls_in(work)}


def _id(handle):
    return handle if isinstance(handle, GroupJob) else handle.id


def _fits(ending, expected, is_revoked):
    if is_revoked and REVOKED in str(ending):  # the whole, or a member that is kept as a result
        return True
    if isinstance(ending, Failure) and isinstance(expected, Failure):
        return ending.culprits <= expected.culprits  # a crash names nobody
    return ending == expected
