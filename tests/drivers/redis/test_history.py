"""What only Redis has to do for the list of jobs."""

import pytest

from aqworker import App, EnqueueFailed
from aqworker.drivers.redis.store import history
from aqworker.drivers.store import Entry
from aqworker.formats.message import Message, encode
from aqworker.formats.records import JobState, record_of
from tests.support.waiting import until, until_stats

LARGE = "x" * 2000


def old_success(id, at):
    record = record_of(Message(1, id=id, task="t"), JobState.SUCCESS)
    record.at = at
    return Entry(id, "", record.step, True, 60, encode(record))


async def test_members_whose_records_have_gone_are_dropped_with_no_reader(own_redis, monkeypatch):
    monkeypatch.setattr(history, "TIDY_INTERVAL", 0)
    server = own_redis()
    async with App(broker=server.url) as app:
        task = app.task(print, name="print")
        jobs = await app.enqueue_many([task.call()] * 350)
        server.call("DEL", *(f"aq:job:{job.id}" for job in jobs))

        async def is_tidy():
            await task.enqueue()
            members = server.call("ZRANGE", "aq:history:{all}:unfinished", 0, -1)
            return sum(member[14:] in gone for member in members) <= 25

        gone = {job.id for job in jobs}
        await until(is_tidy)


async def test_a_full_redis_keeps_nothing_of_a_refused_job_and_lists_those_that_end(own_redis):
    server = own_redis()
    async with App(broker=server.url) as app:
        task = app.task(len, name="len", executor="thread")
        good, bad = await task.enqueue(LARGE), await task.enqueue(1)
        server.call("CONFIG", "SET", "maxmemory", 1)
        before = server.call("DBSIZE")
        with pytest.raises(EnqueueFailed, match="maxmemory"):
            await task.enqueue(LARGE)
        assert (server.call("DBSIZE"), server.call("ZCARD", "aq:history:{all}:unfinished")) == (
            before,
            2,
        )
        async with app.worker():
            await until(lambda: server.call("EXISTS", "aq:history:{all}:unfinished") == 0)
        assert [job.id for job in await app.jobs.list()] == [bad.id, good.id]
    assert all(server.call("PTTL", key) > 0 for key in server.call("KEYS", "aq:history:*"))


async def test_without_scan_the_list_says_what_it_may_lack(own_redis):
    server = own_redis("--user", "default", "on", "nopass", "~*", "&*", "+@all", "-scan")
    async with App(broker=server.url) as app:
        job = await app.send("task")
        page = await app.jobs.list()
    assert [each.id for each in page] == [job.id]
    assert any("release 0.1" in note and "scan" in note for note in page.notes)


@pytest.mark.slow
async def test_a_cluster_lists_the_old_successes_that_ended_last_on_any_node(redis_cluster):
    async with App(broker=redis_cluster.url, namespace="old", history_successes=20) as app:
        await app.backend().store.write([old_success(f"{n:02}", 1000 + n) for n in range(30)])
        new = await app.send("task", [LARGE])

        async def lists_all():
            listed = [job.id for job in await app.jobs.list()]
            return listed == [new.id, *map(str, range(29, 9, -1))]

        await until(lists_all)
        assert (await app.jobs.get(new.id)).args == [LARGE]


async def test_a_refused_write_of_history_holds_up_no_job(own_redis, caplog):
    server = own_redis()
    for index in "unfinished", "succeeded", "failed", "arguments":
        server.call("SET", f"aq:history:{{all}}:{index}", "another program's")
    app = App(broker=server.url)
    task = app.task(len, name="len", executor="thread")
    quiet = app.task(len, name="quiet", executor="thread", ignore_result=True)
    async with app, app.worker():
        assert await (await task.enqueue(LARGE)).result(20) == len(LARGE)
        await app.enqueue_many([task.call(1), quiet.call(1)])
        await until_stats(app, ready=0, unacked=0, dead=2)
    assert "the history of jobs is incomplete" in caplog.text


async def test_a_job_whose_message_and_arguments_are_refused_leaves_no_record(own_redis):
    server = own_redis()
    async with App(broker=server.url) as app:
        await app.send("task", [LARGE])
        (first,) = await app.jobs.list()
        used = server.call("INFO", "memory")["used_memory"]
        server.call("CONFIG", "SET", "maxmemory", int(used) + 2**20)
        with pytest.raises(EnqueueFailed, match="maxmemory"):
            await app.send("task", ["x" * 2**22])
        server.call("CONFIG", "SET", "maxmemory", 0)

        async def has_only_the_first():
            return await app.jobs.list() == [first]

        await until(has_only_the_first)


async def test_the_arguments_of_successes_do_not_fill_a_small_redis(own_redis):
    app = App("test", broker_url=own_redis("--maxmemory", "8mb").url)

    @app.task(name="size")
    async def size(text: str) -> int:
        return len(text)

    try:
        async with app.worker():
            for _ in range(60):
                job = await size.enqueue("x" * 200_000)
                await job.result(20)
        assert not (await job.status()).abridged
    finally:
        await app.close()
