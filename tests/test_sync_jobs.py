"""Following jobs from code that cannot await."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from aqworker import Progress, ResultUnavailable, TaskRevoked, WouldDeadlock, group
from tests.support.marks import WITH_AND_WITHOUT_STORE
from tests.support.waiting import results

pytestmark = WITH_AND_WITHOUT_STORE


async def test_many_threads_wait_at_once_on_one_session(app, double):
    def ask_all():
        with ThreadPoolExecutor(20) as threads:
            return list(threads.map(lambda x: double.enqueue_sync(x).result_sync(20), range(60)))

    async with app.worker():
        assert await asyncio.to_thread(ask_all) == list(range(0, 120, 2))
        assert len(app._client._sessions.keys() - {asyncio.get_running_loop()}) == 1


async def test_a_job_is_read_either_way_however_it_was_sent(app, double):
    awaited, blocked = await double.enqueue(1), await asyncio.to_thread(double.enqueue_sync, 2)
    states = awaited.watch_sync()
    assert (await asyncio.to_thread(next, states)).state == "PENDING"
    reads = asyncio.gather(asyncio.to_thread(awaited.result_sync, 20), blocked.result(20))
    async with app.worker():
        assert await reads == [2, 4]
    assert [each.state for each in await asyncio.to_thread(list, states)] == ["SUCCESS"]


def test_a_job_and_a_group_are_read_revoked_and_forgotten(app, double):
    job, both = double.enqueue_sync(1), group([double.call(1), double.call(2)]).enqueue_sync()
    assert (job.status_sync().state, both.progress_sync()) == ("PENDING", Progress(0, 2))
    for handle in (job, both):
        with pytest.raises(TimeoutError, match="it is PENDING"):
            handle.result_sync(timeout=0)
        handle.revoke_sync()
        with pytest.raises(TaskRevoked):
            handle.result_sync()
        handle.forget_sync()
    assert {each.state for each in [job.status_sync(), *both.status_sync()]} == {"UNKNOWN"}


def test_an_empty_group_needs_no_connection():
    job = group([group([])]).enqueue_sync()
    job.revoke_sync()
    job.forget_sync()
    assert (job.result_sync(), job.status_sync(), job.progress_sync()) == ([[]], [], Progress(0, 0))


async def test_a_blocking_wait_on_an_event_loop_is_refused(double):
    job, members = await double.enqueue(1), await group([double.call(1)]).enqueue()
    for wait in (job.result_sync, members.result_sync, lambda: next(job.watch_sync())):
        with pytest.raises(WouldDeadlock, match="would block this thread's event loop"):
            wait()


@pytest.mark.on("amqp")
def test_a_wait_for_replies_that_go_to_a_stopped_loop_ends(double):
    with asyncio.Runner() as runner:
        job = runner.run(double.enqueue(1))
        with pytest.raises(ResultUnavailable, match=r"the event loop that sent it.* has stopped"):
            job.result_sync(20)


async def test_pool_tasks_thread_tasks_and_forks_can_wait(app, kind, start_worker):
    await start_worker("-c", "1", "--coroutines", "4", app="tests.support.waiters")
    calls = [("total", 4), ("total_in_thread", 5), ("fork", kind != "amqp")]
    assert await results([await app.send(name, [arg]) for name, arg in calls]) == [12, 20, 0]
    assert await (await app.send("give_up")).result(20) == "gave up"
