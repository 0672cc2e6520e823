"""Kills a process between two of its requests, or between a request and its reply."""

import asyncio

from tests.support.proxy import Proxy


class Tripwire:
    """Has proxies of its own for a fleet, and so sees all of that fleet's traffic."""

    def __init__(self, stack):
        self.fleet = None
        self._stack = stack
        self._watch = None

    async def before(self, url):
        """Return the URL by which the fleet is to reach a server."""
        proxy = await self._stack.enter_async_context(Proxy(url))
        proxy.observe = lambda data: self._watch and self._watch(data)
        return proxy.url

    async def kill_after(self, marker, steps):
        """Kill the fleet this many requests and replies after the first that holds `marker`."""
        tripped, left = asyncio.Event(), None

        def watch(data):
            nonlocal left
            if left is None and marker in data:
                left = steps
            elif left is not None:
                left -= 1
            if left == 0:
                self._watch = None
                self.fleet.kill()
                tripped.set()

        self._watch = watch
        await tripped.wait()
