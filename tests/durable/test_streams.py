"""What a task emits, and what a reader of its stream sees."""

import asyncio
import itertools
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

import pytest

from aqworker import (
    ImproperlyConfigured,
    InvalidArgument,
    ResultUnavailable,
    Retry,
    RetryLater,
    Settings,
    TaskFailed,
    TaskRevoked,
    WouldDeadlock,
    current_job,
)
from aqworker.testing import Harness
from tests.support import streaming
from tests.support.marks import ANY_STORE, EVERY_STORE
from tests.support.sample import Thumb
from tests.support.waiting import until, until_state

pytestmark = [pytest.mark.slow, ANY_STORE]


async def read(stream):
    async with asyncio.timeout(60):
        return [item async for item in stream]


async def spell(stream):
    """Return the items as text, with a bar before each restart."""
    async with asyncio.timeout(60):
        return "".join([f"|{item}" if stream.restarted else str(item) async for item in stream])


@pytest.fixture
def say(app):
    @app.task
    async def say(*items) -> None:
        for item in items:
            await current_job().emit(item)

    return say


@pytest.fixture
async def deployed(conf):
    streaming.app.conf.update(**vars(Settings(worker_shutdown_timeout=20)) | conf)
    yield streaming
    await streaming.app.close()


@pytest.fixture
def spy(app, monkeypatch):
    """Return the list of the calls of one method of the store's journals, as it grows."""

    def spy(method):
        journals, calls = app.backend().store.journals, []
        real = getattr(journals, method)
        monkeypatch.setattr(journals, method, lambda *args: calls.append(args) or real(*args))
        return calls

    return spy


async def test_a_reader_gets_each_item_as_it_comes_and_another_can_go_on_from_there(app):
    heard = asyncio.Semaphore(0)

    @app.task
    async def count() -> None:
        for number in range(4):
            await current_job().emit(number)
            await heard.acquire()

    job = await count.enqueue()
    first = job.stream(int)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(first), 0.05)
    async with app.worker(), asyncio.timeout(8):
        async for number in first:
            heard.release()
            if number == 1:
                break
        second, rest = app.job(job.id).stream(start=first.position), []
        async for number in second:
            rest.append(number)
            heard.release()
    assert (first.position, rest, second.position) == (2, [2, 3], 4)
    assert await read(job.stream()) == [0, 1, 2, 3]
    assert await read(job.stream(start=9)) == []


async def test_items_keep_their_types_and_one_that_does_not_fit_raises(app):
    @dataclass
    class Token:
        text: str

    items = [Thumb("a", datetime(2030, 1, 1)), None, (b"\0", Decimal("1.10")), {1: {2}}]

    @app.task
    async def mixed() -> None:
        for item in [*items, Token("local")]:
            await current_job().emit(item)

    async with app.worker():
        await (job := await mixed.enqueue()).result(20)
    stream = job.stream()
    assert [await anext(stream) for _ in items] == items
    assert await read(job.stream(Token, start=4)) == [Token("local")]
    with pytest.raises(ResultUnavailable, match="the item at position 1"):
        await read(job.stream(Thumb))
    for start in (-1, 1.5, None):
        with pytest.raises(InvalidArgument, match="start"):
            job.stream(start=start)


async def test_plain_functions_emit_from_a_thread_and_from_the_pool(deployed):
    in_thread = deployed.app.task(name="in_thread", executor="thread")(deployed.thumbs.function)
    async with deployed.app.worker(worker_concurrency=1):
        for task in (deployed.thumbs, in_thread):
            job = await task.enqueue(3)
            thumbs = await asyncio.to_thread(list, job.stream_sync(Thumb))
            assert [each.path for each in thumbs] == ["0.png", "1.png", "2.png"]
    with pytest.raises(WouldDeadlock, match="async for"):
        next(job.stream_sync())


async def test_concurrent_emits_keep_their_order_and_share_requests(app, spy):
    @app.task
    async def burst() -> None:
        await asyncio.gather(*map(current_job().emit, range(2500)))

    requests = spy("emit")
    async with app.worker():
        assert await read((await burst.enqueue()).stream()) == list(range(2500))
    assert len(requests) < 500


async def test_a_cancelled_emit_leaves_the_later_items_in_place(app):
    @app.task
    async def impatient() -> None:
        job = current_job()
        for number in range(20):
            await job.emit(number)
            hasty = asyncio.create_task(job.emit("maybe"))
            for _ in range(number):
                await asyncio.sleep(0)
            hasty.cancel()
        await job.emit(20)

    async with app.worker():
        items = await read((await impatient.enqueue()).stream())
    assert [item for item in items if item != "maybe"] == list(range(21))


async def test_the_stream_of_a_job_that_does_not_succeed_raises_after_its_last_item(app):
    @app.task
    async def falter(fails: bool) -> None:
        await current_job().emit("so far")
        if fails:
            raise ValueError("no more")
        await current_job().sleep("for ever", "1d")

    async with app.worker():
        failed, revoked = await falter.enqueue(True), await falter.enqueue(False)
        await until_state(revoked, "WAITING")
        await revoked.revoke()
        for job, error in [(failed, TaskFailed), (revoked, TaskRevoked)]:
            stream = job.stream()
            assert await anext(stream) == "so far"
            with pytest.raises(error):
                await read(stream)


async def test_a_job_with_no_record_has_no_stream(app, say):
    @app.task(ignore_result=True)
    async def quiet() -> None: ...

    async with app.worker():
        assert await read((await say.enqueue()).stream()) == []
        await (forgotten := await say.enqueue("private")).result(20)
    begun = forgotten.stream()
    await anext(begun)
    await forgotten.forget()
    assert await app.backend().store.journals.items(f":{forgotten.id}", 0) == []
    for stream in (begun, app.job("nobody").stream(), (await quiet.enqueue()).stream()):
        with pytest.raises(ResultUnavailable):
            await read(stream)


@pytest.mark.on("amqp")
async def test_without_a_store_a_stream_and_a_signal_raise_at_once(say):
    job = await say.enqueue()
    with pytest.raises(ImproperlyConfigured, match=r"stream\(\) needs a store"):
        job.stream()
    with pytest.raises(ImproperlyConfigured, match=r"signal\(\) needs a store"):
        await job.signal("go")


async def test_waking_repeats_nothing_whatever_the_items_hold_and_reads_no_item(app, spy):
    ticks = itertools.count()

    @app.task
    async def chatter() -> None:
        job = current_job()

        async def branch(name):
            await job.emit(f"{name} {next(ticks)}")
            await job.wait_for(name, int, signal="go")

        await job.step("greet", job.emit, "hello")
        for lap in range(3):
            await asyncio.gather(branch(f"a{lap}"), branch(f"b{lap}"))
        await job.emit("bye")

    reads, job = spy("items"), await chatter.enqueue()
    async with app.worker():
        for _ in range(6):
            await until(lambda: app.backend().store.journals.count("default"))
            await job.signal("go", 1)
        await job.result(20)
    assert not reads
    words = [item.split()[0] for item in await read(job.stream())]
    assert words == ["hello", "a0", "b0", "a1", "b1", "a2", "b2", "bye"]


@pytest.mark.parametrize("pauses", [False, True], ids=["at once", "after a suspension"])
@pytest.mark.parametrize(
    ("takes", "seen"),
    [
        (["ab", "a", "abcd"], "abcd"),
        (["abc", "abxy"], "abc|abxy"),
        (["abc", "x", "xy", "abc"], "abc|xy|abc"),
        (["abc", "ab"], "abc|ab"),
    ],
)
async def test_a_step_that_runs_again_goes_on_or_restarts(app, takes, seen, pauses):
    @app.task
    async def recite() -> None:
        job = current_job()

        async def speak():
            for letter in takes[job.attempt - 1]:
                await job.emit(letter)
            if job.attempt < len(takes):
                raise RetryLater

        await job.emit("<")
        if pauses:
            await job.emit("")
            await job.sleep(f"pause {job.attempt}", 0.02)
        await job.step("speak", speak)
        await job.emit(">")

    async with app.worker():
        assert await spell((await recite.enqueue()).stream()) == f"<{seen}>"


async def test_a_restart_says_whose_items_it_voids(app):
    @app.task
    async def draft() -> None:
        job = current_job()
        await job.emit("same")
        await job.step("plan", job.emit, "planned")
        await job.emit("take")
        await job.emit(job.attempt)
        if job.attempt == 1:
            raise RetryLater

    async with app.worker():
        stream = (await draft.enqueue()).stream()
        seen = [(item, stream.step, stream.after, stream.restarted) async for item in stream]
    assert seen == [
        ("same", None, None, False),
        ("planned", "plan", None, False),
        ("take", None, "plan", False),
        (1, None, "plan", False),
        ("take", None, "plan", True),
        (2, None, "plan", False),
    ]


async def test_a_resumed_job_continues_the_stream(app):
    troubles = [OSError()]

    @app.task
    async def fragile() -> None:
        await current_job().emit(1)
        if troubles:
            raise troubles.pop()
        await current_job().emit(2)

    async with app.worker():
        await until_state(job := await fragile.enqueue(), "FAILURE")
        assert await read((await job.resume()).stream()) == [1, 2]


async def test_a_chain_has_the_stream_of_its_last_step(app, say):
    async with app.worker():
        assert await read((await say.call("first").then(say, "last").enqueue()).stream()) == [
            None,
            "last",
        ]


async def test_a_stream_past_its_limit_fails_the_job_and_names_the_step(app):
    @app.task(retry=Retry(attempts=3))
    async def babble() -> None:
        async def talk():
            while True:
                await current_job().emit("")

        await current_job().step("talk", talk)

    app.conf.update(stream_max_bytes=2000)
    async with app.worker():
        with pytest.raises(TaskFailed, match=r"JournalError: .*'talk'.*stream_max_bytes"):
            await read((job := await babble.enqueue()).stream())
    assert (await job.status()).attempt == 1


async def test_a_task_that_reads_a_stream_holds_no_slot(app, say):
    @app.task
    async def relay() -> list[int]:
        return [item async for item in (await say.enqueue(1, 2)).stream()]

    async with app.worker(worker_coroutines=1):
        assert await (await relay.enqueue()).result(20) == [1, 2]


async def test_an_abandoned_stream_stops_listening(app, say, monkeypatch):
    listening = set()

    def follow(key, listener):
        listening.add(listener)
        return lambda: listening.remove(listener)

    monkeypatch.setattr(app.backend().store.journals, "follow", follow)
    reading = asyncio.create_task(read((await say.enqueue()).stream()))
    await until(lambda: listening)
    reading.cancel()
    await until(lambda: not listening)


async def test_under_the_harness_a_stream_that_nothing_feeds_raises(app, say):
    async with Harness(app, timeout=0.1):
        with pytest.raises(WouldDeadlock, match="nothing is running jobs"):
            await read((await say.enqueue()).stream())


@pytest.mark.faults
@pytest.mark.on("redis", also=["postgres"])
async def test_a_stream_lasts_through_outages_of_the_store(proxy, app):
    @app.task
    async def count() -> None:
        for number in range(3000):
            await current_job().emit(number)

    async with app.worker():
        seen = []
        async for number in (await count.enqueue()).stream():
            seen.append(number)
            if number % 1000 == 10:
                proxy.go_down()
                asyncio.get_running_loop().call_later(0.5, proxy.come_up)
    assert seen == list(range(3000))


@pytest.mark.faults
@EVERY_STORE
async def test_kills_repeat_nothing_until_the_output_differs(deployed, start_worker, log):
    takes = ["ab", "abc", "ax", "axy"]
    job = await deployed.recite.enqueue(log, takes)
    reading = asyncio.create_task(spell(job.stream()))
    for take in takes:
        worker = await start_worker(app=streaming.__name__, worker_lease=2, task_max_crashes=9)
        if take != takes[-1]:
            await worker.exit_status(40)
    assert (await reading).lstrip("<0123456789") == "abc|axy>"


@pytest.mark.faults
@EVERY_STORE
async def test_so_do_the_deaths_of_a_pool_process(deployed, log):
    async with deployed.app.worker(worker_concurrency=1, task_max_crashes=9):
        job = await deployed.recite_in_pool.enqueue(log, ["ab", "abc", "ax", "axy"])
        assert await spell(job.stream()) == "abc|axy"
