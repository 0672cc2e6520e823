"""A journal that cannot be understood fails its job, and is not taken for the task's own error."""

import pytest
from msgspec import Raw

from aqworker import Retry, TaskFailed, current_job
from aqworker.drivers.journals import EncodedEntry, PostTerms
from aqworker.durable import waking
from aqworker.formats.journal import VERSION, JournalEntry, Kind
from aqworker.formats.message import encode
from tests.support.waiting import until_waiting_for

DAMAGE = {
    "is not the error of a step": {"kind": Kind.RAISED, "name": "charge", "value": Raw(b"0")},
    "a signal that is not there": {"kind": Kind.RECEIVED, "name": "go", "position": 7},
}


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("cause", DAMAGE)
async def test_a_damaged_entry_fails_the_job_with_no_retry(app, cause):
    keys = []

    @app.task(retry=Retry(attempts=3, backoff=0))
    async def order() -> str:
        job = current_job()
        keys.append(f"{job._message.token}:{job.id}")
        try:
            await job.step("charge", int)
        except Exception:
            return "declined"
        return await job.wait_for("go")

    async with app.worker():
        job = await order.enqueue()
        await until_waiting_for(job, "go")
    entry = EncodedEntry("damaged", encode(JournalEntry(v=VERSION, **DAMAGE[cause])))
    await waking.post(app.backend(), keys[0], entry, PostTerms(60, 100, 10_000))
    await job.signal("go", "gone")
    async with app.worker():
        with pytest.raises(TaskFailed, match=f"JournalError: .*cannot be read: .*{cause}"):
            await job.result(20)
    assert (await job.status()).attempt == 1
