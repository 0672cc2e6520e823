"""Celery's own admin and monitor, for use from a test's event loop."""

import asyncio
import threading

from tests.support.waiting import until

PATIENCE = 20


async def ask(site, command, workers=1, *, to=None, **arguments):
    """Send a command with Celery's `app.control`, and return the replies by node name."""
    options = {"reply": True, "limit": workers, "timeout": PATIENCE} | (to or {})
    replies = await site.call(site.app.control.broadcast, command, arguments, **options)
    assert len(replies) == workers, f"{command}: {replies}"
    return {node: body for reply in replies for node, body in reply.items()}


async def ask_one(site, command, **arguments):
    (reply,) = (await ask(site, command, **arguments)).values()
    return reply


async def until_answers(site, node):
    """On Redis, a request that is sent before a worker has subscribed is lost."""
    await until(lambda: site.call(site.app.control.ping, [node], timeout=0.5), timeout=60)


async def meta(site, id):
    return await site.call(lambda: site.app.backend.get_task_meta(id, cache=False))


async def celery_state(site, result):
    return (await meta(site, result.id))["status"]


async def until_celery_state(site, result, state):
    """Return what Celery's backend then has for the task."""

    async def has_state():
        return (found := await meta(site, result.id))["status"] == state and found

    return await until(has_state)


async def until_listed(site, command, count, workers=1):
    """Wait until the workers' replies have that many tasks between them, and return those."""

    async def listed():
        tasks = [task for each in (await ask(site, command, workers)).values() for task in each]
        return len(tasks) >= count and tasks

    return await until(listed)


class Monitor:
    """Celery's event receiver, and its `State`. It is listening once it has been entered."""

    def __init__(self, site):
        self._site, self._app = site, site.make_app()
        self.events, self.state = [], self._app.events.State()

    async def __aenter__(self):
        self._connection = self._app.connection_for_read()
        self._receiver = self._app.events.Receiver(self._connection, handlers={"*": self._hear})
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

        async def hears_a_probe():
            await self._site.call(self._probe)
            return self.of("probe-sent")

        await until(hears_a_probe)
        return self

    async def __aexit__(self, *_):
        self._receiver.should_stop = True
        await asyncio.to_thread(self._thread.join)

    def of(self, type, uuid=None):
        return [e for e in self.events if e["type"] == type and uuid in (None, e.get("uuid"))]

    async def hears(self, type, uuid=None):
        return (await until(lambda: self.of(type, uuid)))[0]

    def story(self, uuid):
        return [each["type"] for each in self.events if each.get("uuid") == uuid]

    def _hear(self, event):
        self.state.event(dict(event))
        self.events.append(event)

    def _listen(self):
        with self._connection:
            for _ in self._receiver.consume(wakeup=False, safety_interval=0.05):
                pass

    def _probe(self):
        with self._app.connection_for_write() as connection:
            self._app.events.Dispatcher(connection).send("probe-sent")
