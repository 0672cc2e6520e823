"""Dead letters, made without a worker."""

import asyncio
import json
import time


def letter(id, args=(), task="job", error="no", died=None, **fields):
    failure = {"type": "ValueError", "message": error}
    head = {"v": 1, "id": id, "task": task, "reason": "failed", "failure": failure}
    body = {"v": 1, "id": id, "task": task, "args": args, **fields}
    return f"{json.dumps(head | {'died': died or time.time()})}\n{json.dumps(body)}".encode()


async def bury(broker, *letters, queue="default"):
    """In order, if they are few."""
    if len(letters) > 50:
        await asyncio.gather(*(broker.bury(queue, each) for each in letters))
    else:
        for each in letters:
            await broker.bury(queue, each)
