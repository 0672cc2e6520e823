"""Slots, prefetch and the waiting room stay in step, on an event loop and with no server."""

import asyncio
import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

from aqworker import WouldDeadlock
from aqworker.formats.waits import Wait
from aqworker.worker.run import outcomes
from aqworker.worker.run.held_runs import everything
from tests.worker.run.test_slots import Bench

STEPS = ["add", "add", "add child", "wait", "wait", "wait in thread", "wake", "finish", "revoke"]


async def play(script):
    bench = Bench(size=2)
    slots, waits, window = bench.slots, bench.runs.waits, bench.window
    window.consumer.set_aside = lambda _: None
    waits.room.places, open_waits, returns = 3, [], []
    for serial, (step, choice) in enumerate(script):
        runs = list(bench.executing)
        run = runs[choice % len(runs)] if runs else None
        wait = Wait(
            serial, waits._deployment, f"job-{choice}", "plain", started=False, endless=True
        )
        if step.startswith("add") or run is None:
            bench.add(parent=run.message.id if run and step == "add child" else None)
        elif step.startswith("wait"):
            open_waits.append((run, serial))
            with contextlib.suppress(WouldDeadlock):
                (waits.on_wait if step == "wait" else waits.on_wait_elsewhere)(run, wait)
        elif step == "wake" and open_waits:
            waiter, ended = open_waits.pop(choice % len(open_waits))
            returns.append(asyncio.create_task(waiter.after_wait(ended, interrupted=False)))
        elif step == "finish":
            bench.executing[run].set_result(outcomes.Returned())
        elif step == "revoke":
            bench.runs.cancel({run}.__contains__, outcomes.Revoked())
        await bench.turn(3)
        assert slots.busy - len(slots.blocked) <= slots.size, "over capacity"
        assert len(waits.room.occupants) <= waits.room.places
        assert slots.slotless == {each.run for each in waits.room.occupants} | set(slots._returning)
        assert slots.busy >= slots.size or not slots._returning, "a slot idles"
        for each in slots.running:
            is_in_room = waits.room.bookings.get(each) in waits.room.occupants
            assert each.reservation.counted != is_in_room == (each.reservation.size == 0)

    bench.runs.close()
    bench.runs.give_back()
    bench.runs.cancel(everything, outcomes.Interrupted())
    await bench.turn(5)
    assert len(bench.ended) == bench.count
    assert all(each.done() and not each.exception() for each in returns)
    room = waits.room
    assert not any([slots.running, slots.slotless, slots.blocked, slots.may_wait, waits._blocked])
    assert not any([room.bookings, room._by_id, room._awaiting, room._booked, room._occupied])


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 5)), min_size=15, max_size=50))
def test_whatever_befalls_waiting_runs_no_bound_is_exceeded_and_nothing_leaks(script):
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(play(script))
