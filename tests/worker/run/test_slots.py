"""Slots, the runner and the held runs, on an event loop and with no server."""

import asyncio
import time
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from aqworker import App, Limit
from aqworker.client import lanes
from aqworker.drivers.broker import Budget
from aqworker.formats.message import Keys
from aqworker.worker.reservations import PrefetchWindow
from aqworker.worker.run import outcomes
from aqworker.worker.run.held_runs import HeldRuns, everything
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.progress_writer import ProgressWriter
from aqworker.worker.run.runner import Runner, StartChecks
from aqworker.worker.settle import decide
from tests.worker.facts import FAILURE, SETTINGS, STOPPED, delivery, message

FAIR, ORDERED = Keys(fair_by="tenant"), Keys(ordered_by="order")


def load_tasks():
    async def work() -> None: ...

    app = App("slots")
    app.task(work, name="plain")
    app.task(work, name="limited", limit=Limit(concurrency=1))
    app.task(work, name="throttled", rate_limit="1/h")
    tasks = LoadedTasks(app, SETTINGS, pool_can_stop=True)
    tasks.load()
    return tasks


class Bench:
    """The worker's run/ folder, with an executor whose tasks end when the test says so."""

    def __init__(self, size):
        self.executing, self.begun, self.ended, self.count = {}, [], {}, 0
        self.window = PrefetchWindow(lanes.INLINE, SimpleNamespace(budget=Budget()))
        self.window.size = 4
        in_sync = SimpleNamespace(in_sync=True, heard_at=float("inf"))
        runner = Runner(
            executors={"loop": self},
            checks=StartChecks(in_sync, None, lambda *_: True, None),
            progress_writer=ProgressWriter(None, "w@h"),
            observers=[],
            on_end=self._on_end,
            is_torn_down=lambda: False,
            cancel_timeout=0,
        )
        self.runs = HeldRuns(
            runner, load_tasks(), isolates_suspects=False, is_final=decide.reason_to_bury
        )
        self.runs.apply_rate_limits()
        self.slots = self.runs.slots[lanes.INLINE]
        self.slots.resize(size)

    def add(self, task="plain", start_in=0, is_void=False, **fields):
        sent = message(id=str(self.count), task=task, **fields)
        self.count += 1
        held = delivery(sent, keyed=bool(sent.keys) or task == "limited")
        if permit := held.receipt:
            permit.start_at, permit.is_void = time.monotonic() + start_in, is_void
        self.runs.add(*self.window.reserve([held]), sent, self.runs.tasks[task])

    async def close(self):
        self.runs.give_back()
        self.runs.cancel(everything, outcomes.Interrupted())
        await self.runs.until_idle()

    def finish(self, outcome):
        for end in [end for end in self.executing.values() if not end.done()][:1]:
            end.set_exception(outcome) if isinstance(outcome, Exception) else end.set_result(
                outcome
            )

    async def turn(self, times=1):
        for _ in range(times):
            await asyncio.sleep(0)

    async def execute(self, run, begin):
        begin(run)
        self.begun.append(run.message.id)
        self.executing[run] = asyncio.get_running_loop().create_future()
        try:
            return await self.executing[run]
        except asyncio.CancelledError:
            if run.message.stamps:  # a task that swallows its cancellation
                return outcomes.Returned()
            raise
        finally:
            del self.executing[run]

    def _on_end(self, run, outcome):
        self.ended.setdefault(run, []).append(outcome)


async def test_runs_start_by_priority_and_then_in_order_of_arrival():
    bench = Bench(size=0)
    for priority in (0, 5, 0, 9, 5):
        bench.add(priority=priority)
    bench.slots.resize(5)
    await bench.turn()
    assert bench.begun == ["3", "1", "4", "0", "2"]
    await bench.close()


async def test_keyed_runs_start_before_all_others_and_in_the_order_of_the_store():
    bench = Bench(size=0)
    for keys, priority in [(None, 5), (FAIR, 0), (None, 9), (FAIR, 3), (None, 0)]:
        bench.add(keys=keys, priority=priority)
    bench.slots.resize(5)
    await bench.turn()
    assert bench.begun == ["1", "3", "2", "0", "4"]
    await bench.close()


async def test_a_kept_slot_is_for_keyed_runs_until_it_is_no_longer_kept():
    bench = Bench(size=3)
    bench.slots.keep(2)
    for keys in [None, None, None, FAIR]:
        bench.add(keys=keys)
    await bench.turn()
    assert bench.begun == ["0", "3"]
    bench.slots.keep(1)  # which the keyed run is in
    await bench.turn()
    assert bench.begun == ["0", "3", "1"]
    await bench.close()


async def test_lost_permits_stop_only_the_runs_that_keep_others_from_running():
    bench = Bench(size=4)
    for task, keys in [("plain", None), ("plain", FAIR), ("plain", ORDERED), ("limited", None)]:
        bench.add(task, keys=keys)
    bench.add(keys=FAIR)
    bench.add()
    await bench.turn()
    bench.runs.on_permits_lost()
    await bench.turn(3)
    ended = {run.message.id: outcome for run, (outcome,) in bench.ended.items()}
    assert ended == dict.fromkeys("234", outcomes.Interrupted())
    assert bench.begun == ["0", "1", "2", "3", "5"]
    await bench.close()


async def test_a_throttled_run_holds_no_slot_and_beyond_the_spare_prefetch_is_deferred():
    bench = Bench(size=2)
    for task in ["throttled"] * 4 + ["plain"]:
        bench.add(task)
    await bench.turn()
    assert bench.begun == ["0", "4"]
    assert [run.message.id for run in bench.runs.reserved()] == ["1", "2"]
    assert [type(outcome) for (outcome,) in bench.ended.values()] == [outcomes.Throttled]
    await bench.close()


def odd(run):
    return int(run.message.id) % 2 == 1


ENDINGS = [outcomes.Returned(), outcomes.Raised(FAILURE), outcomes.Crashed(FAILURE), OSError()]
jobs = st.fixed_dictionaries(
    {"task": st.sampled_from(["plain", "limited", "limited", "throttled"])},
    optional={
        "priority": st.just(5),
        "expires": st.just(1.0),
        "stamps": st.just({"stubborn": 1}),
        "keys": st.sampled_from([FAIR, ORDERED]),
        "start_in": st.sampled_from([0, 3600]),
        "is_void": st.sampled_from([False, False, True]),
    },
)
steps = st.one_of(
    st.tuples(st.just("add"), jobs),
    st.tuples(st.just("add"), jobs),
    st.tuples(st.just("turn"), st.integers(1, 3)),
    st.tuples(st.just("finish"), st.sampled_from(ENDINGS)),
    st.tuples(st.just("resize"), st.integers(0, 3)),
    st.tuples(st.just("keep"), st.integers(0, 3)),
    st.tuples(st.just("lose permits"), st.none()),
    st.tuples(st.just("cancel"), st.sampled_from(STOPPED)),
    st.tuples(st.just("end unbegun"), st.sampled_from(STOPPED)),
)


def is_exclusive(run):
    return run.spec.limit or run.message.keys == ORDERED


def check_sharing(slots, started):
    assert slots.keyed == {run for run in slots.running if run.permit}
    free, plain = slots.size - len(slots.running), slots.running - slots.keyed
    if any(run.permit for run in slots.queued):
        assert free <= 0, "a permit idles"
    elif slots.queued:
        assert free <= max(0, slots.kept - len(slots.keyed)), "a slot idles"
    if started & plain:
        assert len(plain) <= slots.size - slots.kept, "a kept slot was taken"


async def play(script):
    bench = Bench(size=2)
    slots, runs = bench.slots, bench.runs
    for step, detail in script:
        before = set(slots.running)
        match step:
            case "add":
                bench.add(**detail)
            case "turn":
                await bench.turn(detail)
            case "finish":
                bench.finish(detail)
            case "resize":
                slots.resize(detail)
            case "keep":
                slots.keep(detail)
            case "lose permits":
                runs.on_permits_lost()
                assert all(run.stop for run in runs.reserved() if run.permit)
                assert all(run.stop for run in slots.running if is_exclusive(run))
            case "cancel":
                runs.cancel(odd, detail)
            case "end unbegun":
                runs.end_unbegun(odd, detail)
        assert len(slots.running) <= slots.size or slots.running <= before, "over capacity"
        check_sharing(slots, started=slots.running - before)
        assert len(bench.ended) + len(runs.active()) + len(runs.reserved()) == bench.count

    runs.close()  # a cold shutdown
    runs.give_back()
    runs.cancel(everything, outcomes.Interrupted())
    begun = list(bench.begun)
    await bench.turn(5)
    assert (bench.begun, slots.running, slots.keyed) == (begun, set(), set())
    assert len(bench.ended) == bench.count
    for run, (outcome,) in bench.ended.items():
        assert run.stop is None or outcome == run.stop
        assert not (run.message.expires and run.began)
        if run.permit and run.began:
            assert not run.permit.is_void
            assert run.permit.start_at <= run.began or not run.spec.limit
        if run.spec.limit:
            assert run.permit.is_used == bool(run.began), "a start that is not used is given back"


@settings(max_examples=150)
@given(st.lists(steps, min_size=10, max_size=40))
def test_whatever_befalls_runs_each_ends_once_and_no_slot_is_exceeded_leaked_or_idle(script):
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(play(script))
