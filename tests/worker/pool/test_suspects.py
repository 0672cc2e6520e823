"""Telling a task that kills its worker from those that were only there."""

import signal

import pytest

from aqworker import TaskFailed, TaskRevoked
from aqworker.drivers.broker import Lane
from aqworker.formats.message import Message, encode, new_id
from aqworker.worker import node, suspects
from tests.support.drivers import publish
from tests.support.marks import EVERY_STORE
from tests.support.waiting import lines, results, until, until_letters, until_state, until_stats

pytestmark = [pytest.mark.faults, EVERY_STORE]


@pytest.fixture
def start(start_worker, monkeypatch):
    monkeypatch.setenv("LIMITS", "1")
    return lambda *flags, pool="threads", **settings: start_worker(
        "-P", pool, *flags, app="tests.support.rough", **settings
    )


@pytest.fixture
async def suspect(make_backend):
    """Publish a task as if it had been in so many workers that died, and return its id."""
    broker = make_backend().broker

    async def send(task, *args, deaths=suspects.SUSPECT_AFTER, queue="default"):
        arguments = encode([{"$": "path", "v": str(each)} for each in args])
        body = encode(Message(1, id=(id := new_id()), task=task, deaths=deaths))
        await publish(broker, body[:-1] + b',"args":%b}' % arguments, lane=Lane(queue, "suspect"))
        return id

    return send


async def test_after_five_kills_from_outside_all_run_side_by_side_and_new_tasks_start(
    app, start, log, gate, tmp_path
):
    jobs = [await app.send("hold", [log, gate]) for _ in range(100)]
    for kills in range(6):
        worker = await start()
        await until(lambda: len(lines(log)) == 100 * (kills + 1))  # noqa: B023
        if kills < 5:
            worker.kill()
    await (await app.send("hold", [tmp_path / "other", log])).result(20)
    gate.touch()
    assert await results(jobs) == [1] * 100
    await until_stats(app, ready=0, unacked=0, dead=0)


@pytest.mark.parametrize(("killer", "beside"), [("kill", 6), ("kill_limited", 0)])
async def test_a_killer_becomes_a_dead_letter_and_takes_no_other_with_it(
    app, start, log, gate, tmp_path, killer, beside
):
    neighbours = [await app.send("hold", [log, gate]) for _ in range(beside)]
    strikes = tmp_path / "strikes"
    poison = await app.send(killer, [strikes, log, beside])
    for _ in range(suspects.SUSPECT_AFTER):
        worker = await start(wait=False)
        assert await worker.exit_status(40) == -signal.SIGKILL
    worker = await start(task_max_crashes=2)

    with pytest.raises(TaskFailed, match="WorkerLost: its process was killed by SIGKILL"):
        await poison.result(40)
    gate.touch()
    assert await results(neighbours) == [1] * beside
    assert [letter.id for letter in await until_letters(app)] == [poison.id]
    assert worker.alive


@pytest.mark.on("sqlite", also=["postgres"])
async def test_a_task_that_kills_its_worker_even_from_a_child_is_given_up_alone(
    app, start, suspect, log, gate, tmp_path
):
    strikes, deaths = tmp_path / "strikes", suspects.ALONE_AFTER
    poison = await suspect("kill_from_a_child", strikes, deaths=deaths)
    worker = await start("-c", 1, pool="processes", wait=False, task_max_crashes=1)
    innocents = [await suspect("hold", log, gate, deaths=deaths) for _ in range(2)]
    gate.touch()
    assert await worker.exit_status(40) == -signal.SIGKILL
    await start(task_max_crashes=1)
    assert [letter.id for letter in await until_letters(app)] == [poison]
    await until_stats(app, ready=0, unacked=0, delayed=0, dead=1)
    assert {line.split()[0] for line in lines(log)} == set(innocents)


@pytest.mark.on("sqlite")
async def test_a_suspect_is_limited_reported_on_and_stopped_like_any_task(
    app, start, suspect, log, gate
):
    worker = await start()
    ids = [await suspect(name, log, gate) for name in ("hold", "hold_in_thread", "overrun")]
    revoked, threaded, overrun = map(app.job, ids)
    await until_letters(app)
    with pytest.raises(TaskFailed, match="TimeLimitExceeded"):
        await overrun.result(20)

    async def has_reported():
        return (await revoked.status()).progress

    await until(has_reported)
    assert worker.pid not in {int(line.split()[1]) for line in lines(log)}
    await revoked.revoke(terminate=True)
    with pytest.raises(TaskRevoked):
        await revoked.result(20)
    gate.touch()
    assert await threaded.result(20) == 1
    await worker.logs(f"hold_in_thread[{threaded.id}]: through the gate")
    worker.signal(signal.SIGTERM)
    assert await worker.exit_status() == 0


@pytest.mark.on("sqlite")
async def test_suspects_keep_within_a_cap_that_was_asked_for(app, start, suspect, log, gate):
    await start("--coroutines", 2)
    await app.send("hold", [log, gate])
    await until(lambda: lines(log))
    for _ in range(2):
        await suspect("hold", log, gate)
    await until_stats(app, ready=0, unacked=3)
    await until(lambda: len(lines(log)) == 2)
    (reserved,) = (await app.control.inspect(timeout=20).reserved()).values()
    assert (len(reserved), len(lines(log))) == (1, 2)


@pytest.mark.on("sqlite")
async def test_a_worker_inside_another_program_runs_suspects_itself(app, suspect):
    runs = []

    @app.task(name="local")
    async def local() -> None:
        runs.append(1)

    await suspect("local")
    async with app.worker():
        await until(lambda: runs)


@pytest.mark.on("sqlite", also=["postgres"])
async def test_a_task_that_runs_at_most_once_and_never_started_is_no_suspect(
    start, suspect, log, gate
):
    worker = await start()
    await suspect("hold_once", log, gate)
    (line,) = await until(lambda: lines(log))
    assert int(line.split()[1]) == worker.pid


@pytest.mark.on("sqlite")
async def test_a_suspect_that_fills_its_container_is_killed_before_the_worker_is(
    app, start, suspect, tmp_path, monkeypatch
):
    monkeypatch.setenv("MEMORY_ALARM", str(alarm := tmp_path / "alarm"))
    worker = await start(task_max_crashes=1)
    id = await suspect("swell", alarm)
    assert [letter.id for letter in await until_letters(app)] == [id]
    assert "memory is running out" in worker.log


@pytest.mark.on("sqlite", also=["postgres"])
async def test_a_job_that_waits_for_its_permit_after_a_death_reads_as_pending(
    app, start, log, gate
):
    doomed = await start("-Q", "default,other")
    first = await app.send("hold_alone", [log, gate])
    await until_state(first, "STARTED")
    await app.send("hold_alone", [log, gate], queue="other")
    await until_stats(app, "other", ready=1)
    doomed.kill()
    await start("-Q", "other")
    await until(lambda: len(lines(log)) == 2)
    await start()
    await until_state(first, "PENDING")


@pytest.mark.on("sqlite")
def test_a_containers_memory_is_measured_without_its_cache(kind, tmp_path):
    assert node.memory_in_use(tmp_path) is None
    (tmp_path / "memory.stat").write_text("anon 700\nfile 300\nshmem 50\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert node.memory_in_use(tmp_path) is None
    (tmp_path / "memory.max").write_text("1000\n")
    assert node.memory_in_use(tmp_path) == 0.75


@pytest.mark.on("sqlite")
async def test_a_suspect_from_an_added_queue_has_that_queues_resources(
    app, start, suspect, log, gate
):
    await start()
    await suspect("hold", log, gate)
    await until(lambda: lines(log))
    await app.control.add_consumer("ml", reply=True, timeout=20)
    await suspect("predict", queue="ml")
    await until_stats(app, "ml", ready=0, unacked=0, dead=0)
