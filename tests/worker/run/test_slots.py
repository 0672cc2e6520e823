"""Slots, the runner and the held runs, on an event loop and with no server."""

import asyncio
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from aqworker import App, Limit
from aqworker.client import lanes
from aqworker.drivers.broker import Budget
from aqworker.flow_control.parking import Permit
from aqworker.worker.reservations import PrefetchWindow
from aqworker.worker.run import outcomes
from aqworker.worker.run.held_runs import HeldRuns, everything
from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.progress_writer import ProgressWriter
from aqworker.worker.run.runner import Runner, StartChecks
from aqworker.worker.settle import decide
from tests.worker.facts import FAILURE, SETTINGS, STOPPED, delivery, message


def load_tasks():
    async def work() -> None: ...

    app = App("slots")
    app.task(work, name="plain")
    app.task(work, name="limited", limit=Limit(concurrency=1))
    app.task(work, name="throttled", rate_limit="1/h")
    tasks = LoadedTasks(app, SETTINGS, pool_can_stop=True)
    tasks.load()
    return tasks


class OnePermit:
    """A limiter whose answer takes a turn of the loop, in which its caller may be cancelled."""

    def __init__(self):
        self.holders, self._count = set(), 0

    def new_permit(self, message):
        self._count += 1
        return Permit(message.task, str(self._count))

    async def acquire(self, permit, concurrency, ticket):
        if len(self.holders) < concurrency:
            self.holders.add(permit)
        await asyncio.sleep(0)
        return permit in self.holders


class Bench:
    """The worker's run/ folder, with an executor whose tasks end when the test says so."""

    def __init__(self, size):
        self.executing, self.begun, self.ended, self.count = {}, [], {}, 0
        self.limiter, self.closed = OnePermit(), False
        self.window = PrefetchWindow(lanes.INLINE, SimpleNamespace(budget=Budget()))
        self.window.size = 4
        in_sync = SimpleNamespace(in_sync=True, heard_at=float("inf"))
        runner = Runner(
            executors={"loop": self},
            checks=StartChecks(in_sync, self.limiter, None, lambda *_: True),
            progress_writer=ProgressWriter(None),
            observers=[],
            on_end=self._on_end,
            is_torn_down=lambda: False,
            cancel_timeout=0,
        )
        self.runs = HeldRuns(runner, load_tasks(), isolates_suspects=False)
        self.runs.apply_rate_limits()
        self.slots = self.runs.slots[lanes.INLINE]
        self.slots.resize(size)

    def add(self, task="plain", **fields):
        sent = message(id=str(self.count), task=task, **fields)
        self.count += 1
        self.runs.add(*self.window.reserve([delivery(sent)]), sent, self.runs.tasks[task])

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
        assert sum(each.spec.name == "limited" for each in self.executing) <= 1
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
        began = run.began is not None
        end = decide.RunEnd(
            run.reservation.delivery, run.message, run.spec, outcome, began, permit=run.permit
        )
        self.limiter.holders -= set(decide.after_run(end, SETTINGS).frees)


async def test_runs_start_by_priority_and_then_in_order_of_arrival():
    bench = Bench(size=0)
    for priority in (0, 5, 0, 9, 5):
        bench.add(priority=priority)
    bench.slots.resize(5)
    await bench.turn()
    assert bench.begun == ["3", "1", "4", "0", "2"]
    bench.runs.cancel(everything, outcomes.Interrupted())
    await bench.runs.until_idle()


async def test_a_throttled_run_holds_no_slot_and_beyond_the_spare_prefetch_is_deferred():
    bench = Bench(size=2)
    for task in ["throttled"] * 4 + ["plain"]:
        bench.add(task)
    await bench.turn()
    assert bench.begun == ["0", "4"]
    assert [run.message.id for run in bench.runs.reserved()] == ["1", "2"]
    assert [type(outcome) for (outcome,) in bench.ended.values()] == [outcomes.Throttled]
    bench.runs.cancel(everything, outcomes.Interrupted())
    await bench.runs.until_idle()


def odd(run):
    return int(run.message.id) % 2 == 1


ENDINGS = [outcomes.Returned(), outcomes.Raised(FAILURE), outcomes.Crashed(FAILURE), OSError()]
jobs = st.fixed_dictionaries(
    {"task": st.sampled_from(["plain", "limited", "limited", "throttled"])},
    optional={"priority": st.just(5), "expires": st.just(1.0), "stamps": st.just({"stubborn": 1})},
)
steps = st.one_of(
    st.tuples(st.just("add"), jobs),
    st.tuples(st.just("add"), jobs),
    st.tuples(st.just("turn"), st.integers(1, 3)),
    st.tuples(st.just("finish"), st.sampled_from(ENDINGS)),
    st.tuples(st.just("resize"), st.integers(0, 3)),
    st.tuples(st.just("cancel"), st.sampled_from(STOPPED)),
    st.tuples(st.just("end unbegun"), st.sampled_from(STOPPED)),
)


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
            case "cancel":
                runs.cancel(odd, detail)
            case "end unbegun":
                runs.end_unbegun(odd, detail)
        assert len(slots.running) <= slots.size or slots.running <= before, "over capacity"
        assert len(slots.running) >= slots.size or not slots.queued, "a slot idles"
        assert len(bench.ended) + len(runs.active()) + len(runs.reserved()) == bench.count

    runs.close()  # a cold shutdown
    runs.give_back()
    runs.cancel(everything, outcomes.Interrupted())
    begun = list(bench.begun)
    await bench.turn(5)
    assert (bench.begun, slots.running, bench.limiter.holders) == (begun, set(), set())
    assert len(bench.ended) == bench.count
    for run, (outcome,) in bench.ended.items():
        assert run.stop is None or outcome == run.stop
        assert not (run.message.expires and run.began)
        assert getattr(outcome, "failure", FAILURE).type != "AssertionError"


@settings(max_examples=150)
@given(st.lists(steps, min_size=10, max_size=40))
def test_whatever_befalls_runs_each_ends_once_and_no_slot_or_permit_is_exceeded_or_leaked(script):
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(play(script))
