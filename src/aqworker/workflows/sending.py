"""Sending the work of a `run`, which a replay of its job may have to complete.

Workers drop a second copy of a step only while the store has the mark of the first. A job that was
cut short may be resumed weeks later, so the marks last long until the whole work is known as sent.
"""

import contextlib
from collections.abc import Awaitable, Callable

from aqworker.client import Client, copies, following
from aqworker.client.entries import Holder
from aqworker.client.plans import Draft, Plan
from aqworker.drivers.store import Store
from aqworker.errors import AqworkerError
from aqworker.runtime.timing import together
from aqworker.workflows.generations import Generations
from aqworker.workflows.lifetimes import Lifetimes


async def send_work(
    client: Client, plan: Plan, id: str, on_sent: Callable[[], Awaitable[None]]
) -> None:
    """Send the steps that have not been sent. After `on_sent`, nobody sends this work again."""
    store, settings = client.session().backend.store, client.settings
    if is_repeat := not await copies.begin_sending(store, id):
        if await Generations(store, settings).why_closed(id):
            await on_sent()
            return
        plan = await _remainder(store, plan)
    await client.send(plan, deferrable=False)
    if plan.starts:
        longest = max(plan.starts, key=lambda draft: draft.delay)
        await Lifetimes(store, settings).outlast(longest.message, longest.delay)
    await on_sent()
    if not is_repeat:
        with contextlib.suppress(AqworkerError):  # then the marks last longer
            await copies.end_sending(store, id, plan.starts, settings.result_expires)


async def _remainder(store: Store, plan: Plan) -> Plan:
    """Once any step was sent, so was all that the store keeps, and workers may have changed it."""
    were_met = await together([_was_met(store, draft) for draft in plan.starts])
    if not any(were_met):
        return plan
    left = [draft for draft, was_met in zip(plan.starts, were_met, strict=True) if not was_met]
    return Plan(left)


async def _was_met(store: Store, draft: Draft) -> bool:
    """By a worker, or by a purge."""
    step = draft.message
    has_reached_worker = await copies.has_other_copy(store, step)
    return has_reached_worker or await following.has_ended(store, Holder(step.id, step.token))
