"""The loop that synchronous callers share."""

import asyncio
import contextvars
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aqworker.client import portal as portal_module
from aqworker.client.portal import Portal, waiting_caller


@pytest.fixture
def portal():
    yield (portal := Portal())
    portal.close()


def test_a_call_sees_its_callers_variables_and_leaves_them_alone(portal):
    variable = contextvars.ContextVar("variable")
    variable.set("caller's")

    async def swap():
        return variable.set("call's").old_value

    assert portal.call(swap) == portal.call(swap) == variable.get() == "caller's"


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError, TimeoutError])
def test_any_error_reaches_the_caller_and_the_loop_goes_on(portal, error):
    async def fail():
        raise error

    with pytest.raises(error):
        portal.call(fail)
    assert portal.call(lambda: asyncio.to_thread(abs, -1)) == 1


def test_ctrl_c_ends_the_wait_and_cancels_the_call(portal):
    cancelled, interruptions = threading.Event(), [KeyboardInterrupt]

    def interrupt_once(*_):
        if interruptions:
            raise interruptions.pop()

    async def wait_for_ever():
        try:
            while True:  # Python sleeps through a signal that comes just as it begins to block
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)
                await asyncio.sleep(0.01)
        finally:
            cancelled.set()

    before = signal.signal(signal.SIGUSR2, interrupt_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            portal.call(wait_for_ever)
        assert cancelled.wait(20)
    finally:
        if cancelled.is_set():  # or the next signal would kill this process
            signal.signal(signal.SIGUSR2, before)


def test_closing_neither_waits_for_a_long_call_nor_breaks_it(portal, monkeypatch):
    monkeypatch.setattr(portal_module, "_CALLS_GRACE", 0.01)
    monkeypatch.setattr(portal_module, "_CLOSING_TIME", 1000)
    began, gate = threading.Event(), threading.Event()

    async def hold():
        began.set()
        await asyncio.to_thread(gate.wait)
        return threading.current_thread()

    with ThreadPoolExecutor() as callers:
        held = callers.submit(portal.call, hold)
        began.wait(20)
        portal.close()
        gate.set()
        thread = held.result(20)
    thread.join(20)
    assert not thread.is_alive()


def test_a_call_from_the_loop_itself_raises_rather_than_deadlocks(portal):
    async def nested():
        portal.call(nested)

    with pytest.raises(RuntimeError, match="Await the method without _sync"):
        portal.call(nested)


def test_the_caller_does_the_work_that_a_call_hands_back(portal):
    async def hand_back():
        caller = waiting_caller.get()
        work = [caller.run(threading.get_ident), caller.run(lambda: 1 / 0), caller.run(list)]
        return await asyncio.gather(*work, return_exceptions=True)

    thread, error, empty = portal.call(hand_back)
    assert (thread, type(error), empty) == (threading.get_ident(), ZeroDivisionError, [])


def test_ctrl_c_in_work_that_was_handed_back_leaves_nothing_waiting_for_the_caller(portal):
    outcomes = queue.SimpleQueue()

    def interrupted():
        raise KeyboardInterrupt

    async def stubborn():
        for _ in range(2):
            try:
                await waiting_caller.get().run(interrupted)
            except asyncio.CancelledError:
                outcomes.put("cancelled")

    async def shielded():
        await asyncio.shield(stubborn())

    with pytest.raises(KeyboardInterrupt):
        portal.call(shielded)
    assert outcomes.get(timeout=20) == outcomes.get(timeout=20) == "cancelled"
