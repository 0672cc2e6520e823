"""What `options(transaction=...)` must do in every library, in production and in a harness."""

import pytest

from aqworker import JobExists, group


class Scenarios:
    """Each scenario notes the jobs that must run, and those that must not."""

    def __init__(self, app):
        self.app, self.ran = app, []
        self.kept, self.undone = {}, {}

        @app.task(name="note")
        async def note(label: str) -> str:
            self.ran.append(label)
            return label

        @app.task(name="count")
        async def count(labels: list[str]) -> int:
            return len(labels)

        self.note, self.count = note, count

    async def play(self, connected):
        """Run them all, while no worker runs."""
        for scenario in (self._ends, self._savepoints, self._batches, self._taken_names):
            await scenario(connected)
        for expected, jobs in ("PENDING", self.kept), ("UNKNOWN", self.undone):
            states = {label: (await job.status()).state for label, job in jobs.items()}
            assert states == dict.fromkeys(jobs, expected)

    async def check_results(self):
        assert {label: await job.result(20) for label, job in self.kept.items()} == {
            label: label for label in self.kept
        }
        assert await self._workflow.result(20) == 2
        assert sorted(self.ran) == sorted([*self.kept, "left", "right"])

    async def _send(self, connected, jobs, label, **options):
        jobs[label] = await connected.enqueue(self.note.call(label), **options)
        return jobs[label]

    async def _ends(self, connected):
        async with connected.rolled_back():
            await self._send(connected, self.undone, "first statement of a rollback")
        async with connected.block():
            job = await self._send(connected, self.kept, "only statement of a commit")
            assert (await job.status()).state == "UNKNOWN"
        assert (await job.status()).state == "PENDING"

    async def _savepoints(self, connected):
        async with connected.block():
            async with connected.rolled_back():
                await self._send(connected, self.undone, "first savepoint rolled back")
            await self._send(connected, self.kept, "before a savepoint")
            async with connected.block():
                await self._send(connected, self.kept, "savepoint released")
            async with connected.rolled_back(), connected.block():
                await self._send(connected, self.undone, "released in one that is rolled back")
        async with connected.rolled_back():
            await connected.execute("SELECT 1")
            async with connected.block():
                await self._send(connected, self.undone, "released before a rollback")

    async def _batches(self, connected):
        for block, jobs in (connected.rolled_back, self.undone), (connected.block, self.kept):
            labels = [f"{block.__name__} {number}" for number in range(2)]
            workflow = group(map(self.note.call, ["left", "right"])).then(self.count)
            async with block():
                sent = await connected.enqueue_many(self.app, map(self.note.call, labels))
                self._workflow = await connected.enqueue(workflow)
            jobs.update(zip(labels, sent, strict=True))
        assert (await self._workflow.status()).state == "PENDING"

    async def _taken_names(self, connected):
        self.kept["plain"] = await self.note.options(id="plain").enqueue("plain")
        async with connected.rolled_back():
            await self._send(connected, {}, "names given up", id="7", unique="seven")
        async with connected.block():
            first = await self._send(connected, self.kept, "names", id="7", unique="seven")
            assert (await self._send(connected, {}, "same key", unique="seven")).id == first.id
            for id in ("7", "plain"):
                with pytest.raises(JobExists):
                    await self._send(connected, {}, "same id", id=id)
            await self._send(connected, self.kept, "after a taken id")
        assert (await self.note.options(unique="seven").enqueue("same key")).id == first.id
        with pytest.raises(JobExists):
            await self.note.options(id="7").enqueue("same id")
