"""Kills a process between two of its requests, or between a request and its reply."""

import asyncio

_PATIENCE = 120


class Tripwire:
    """Has the proxies that only one fleet uses, and so sees all of that fleet's traffic."""

    def __init__(self, proxies):
        self.fleet, self.proxies = None, proxies
        self._watch = None
        self._turn = asyncio.Lock()
        for proxy in proxies.values():
            proxy.observe = lambda data: self._watch and self._watch(data)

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

        async with self._turn, asyncio.timeout(_PATIENCE):
            await self.fleet.until_whole()
            self._watch = watch
            await tripped.wait()
