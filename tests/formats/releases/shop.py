"""An app that runs on the first release and on this one. It uses only what both have.

As a program, it is a sender: each line of its input names a request, and gives its arguments.
"""

import asyncio
import json
import os
import sys
from decimal import Decimal
from pathlib import Path

import aqworker
from aqworker import App, Limit, Queue, RetryLater, StepFailure, TaskFailed, TaskRevoked, group

RELEASE = "new" if hasattr(aqworker, "Debounce") else "old"
PATIENCE = 40

app = App("shop", task_queues=[Queue("default", priorities=2), "old", "new"])


def note_start(label):
    with Path(os.environ["LOG"]).open("a") as log:
        log.write(f"{RELEASE} {label}\n")


@app.task(name="halve")
async def halve(amount: Decimal, label: str, stuck_on: str = "") -> Decimal:
    """It never ends on the release `stuck_on`."""
    note_start(label)
    if stuck_on == RELEASE:
        await asyncio.Event().wait()
    if amount < 0:
        raise ValueError(f"{amount} is negative")
    return amount / 2


@app.task(name="in_pool")
def in_pool(amount: Decimal, label: str) -> Decimal:
    note_start(label)
    return amount / 2


@app.task(name="retried")
async def retried(amount: Decimal, label: str, stuck_on: str = "", delay: float = 0.1) -> Decimal:
    if aqworker.current_job().attempt == 1:
        raise RetryLater(delay)
    return await halve(amount, label, stuck_on)


@app.task(name="total")
async def total(parts: list[Decimal]) -> Decimal:
    note_start(f"total of {sum(parts)}")
    return sum(parts)


@app.task(name="alert")
async def alert(failure: StepFailure) -> None:
    note_start(f"alert: {failure.message}")


@app.task(name="tick", queue="ticks")
async def tick() -> None: ...


app.task(halve.function, name="untracked", ignore_result=True)
app.schedule("pulse", tick.call(), every=0.5)
if app.conf.store:
    app.task(halve.function, name="limited", limit=Limit(concurrency=1))

jobs = {}


async def send(label, task="halve", amount=8, options=None, **arguments):
    sender = app.tasks[task].options(**options or {})
    jobs[label] = await sender.enqueue(Decimal(amount), label, **arguments)
    return jobs[label].id


async def send_chain(label, amount, stuck_on):
    chain = halve.call(Decimal(amount), f"{label} 1", stuck_on if amount < 0 else "")
    chain = chain.then(halve, f"{label} 2", stuck_on).then(in_pool, f"{label} 3")
    return (await chain.on_error(alert).enqueue()).id


async def send_fan_in(stuck_on):
    members = halve.call(Decimal(2), "member 1"), halve.call(Decimal(4), "member 2", stuck_on)
    jobs["fan-in"] = await group(members).then(total).enqueue()
    return jobs["fan-in"].id


async def outcome(label, polling=True):
    """On Redis, a wait for a worker of the other release can take 10 s longer than polling."""
    try:
        async with asyncio.timeout(PATIENCE):
            while polling and not (await state(label)).final:
                await asyncio.sleep(0.02)
            return repr(await jobs[label].result())
    except TaskRevoked:
        return "revoked"
    except TaskFailed as error:
        return f"{error.type}: {error.message}"


async def state(label):
    return (await jobs[label].status()).state


async def progress(label):
    return getattr((await jobs[label].status()).progress, "done", 0)


async def revoke(label, **options):
    await jobs[label].revoke(**options)


async def control(command, **arguments):
    return await app.control.broadcast(command, arguments, reply=True, timeout=PATIENCE)


async def revoke_in(node, id):
    return await app.control.revoke(id, destination=node, reply=True, timeout=PATIENCE)


async def inspect(question):
    return await getattr(app.control.inspect(timeout=PATIENCE), question)()


async def dead_letters():
    return sorted(letter.arguments()[0][1] for letter in await app.dead_letters.list())


async def unacked():
    return (await app.queues.stats("default"))["default"].unacked


async def parked():
    """Only the first release can answer."""
    return await app._client.session().backend.store.gates.count("default")


async def last_tick():
    (status,) = await app.scheduler().status()
    return status.last and status.last.timestamp()


async def serve():
    async with app:
        while line := await asyncio.to_thread(sys.stdin.readline):
            name, args, kwargs = json.loads(line)
            print(json.dumps(await globals()[name](*args, **kwargs), default=str), flush=True)


if __name__ == "__main__":
    asyncio.run(serve())
