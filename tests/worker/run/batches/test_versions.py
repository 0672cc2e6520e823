"""Batch tasks whose sender, worker or pool process has another version of the code, or none."""

import pytest

from aqworker import Debounce, TaskFailed
from tests.support.marks import ANY_STORE
from tests.support.waiting import results, until_stats

pytestmark = ANY_STORE

CODE = """
import asyncio, os, aqworker
app = aqworker.App()

@app.task
async def hold(gate):
    while not os.path.exists(gate):
        await asyncio.sleep(0.01)
"""
PLAIN = CODE + "@app.task\n{} shout(word): return word.upper()"
BATCH = (
    CODE + "@app.batch_task(size=3, wait='5m')\n{} shout(words): return [w.upper() for w in words]"
)


@pytest.fixture
def start(start_worker, tmp_path):
    async def start(code, **settings):
        (tmp_path / "code_.py").write_text(code)
        settings |= {"worker_pool_restarts": True, "worker_prefetch_multiplier": 8}
        return await start_worker("-c", 1, app="code_", **settings)

    return start


async def test_calls_by_name_keep_their_keys_and_join_no_batch(app, make_app, ran):
    sender = make_app()

    @app.batch_task(name="record", size=2, wait="5m")
    async def record(words: list[str]) -> None:
        ran.append(words)

    unkeyed = [await sender.send("record", ["first"])]
    keyed = [await sender.send("record", [word], ordered_by="k") for word in "abc"]
    keyed.append(await sender.send("record", ["fair"], fair_by="k"))
    keyed.append(await sender.send("record", ["limited"], limit_key="k"))
    for word in ("old", "new"):
        job = await sender.send("record", [word], debounce=Debounce("k", wait=0.2))
    async with app.worker():
        await results([*keyed, job], 10)
        await results([*unkeyed, await sender.send("record", ["second"])], 10)
    assert ran.pop() == ["first", "second"]
    assert sorted(ran) == [["a"], ["b"], ["c"], ["fair"], ["limited"], ["new"]]
    assert [word for (word,) in ran if len(word) == 1] == ["a", "b", "c"]
    await until_stats(app, ready=0, unacked=0, delayed=0)


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [(PLAIN, BATCH), (BATCH, PLAIN)], ids=["to", "from"])
async def test_a_reload_that_changes_the_batching_has_held_calls_run_the_new_way(
    app, admin, start, tmp_path, gate, old, new
):
    await start(old.format("async def"))
    await app.send("code_.hold", [gate])
    jobs = [await app.send("code_.shout", [word]) for word in ("ab", "cd")]
    await admin.until_reserved(2)
    (tmp_path / "code_.py").write_text(new.format("async def"))
    assert "ok" in await admin.tell("pool_restart", reload=True)
    gate.touch()
    jobs.append(await app.send("code_.shout", ["ef"]))
    assert await results(jobs, 10) == ["AB", "CD", "EF"]


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [(PLAIN, BATCH), (BATCH, PLAIN)], ids=["to", "from"])
async def test_a_pool_process_with_newer_code_never_takes_an_item_for_a_list(
    app, admin, start, tmp_path, old, new
):
    await start(old.format("def"), task_unknown_grace=0)
    (tmp_path / "code_.py").write_text(new.format("def"))
    assert "ok" in await admin.tell("pool_restart")
    for job in [await app.send("code_.shout", [word]) for word in ("ab", "cd", "ef")]:
        with pytest.raises(TaskFailed, match="a batch task since the worker imported it"):
            await job.result(20)
