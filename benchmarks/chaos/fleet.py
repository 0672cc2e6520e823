"""Processes, kept at strength as a supervisor would."""

import asyncio
import contextlib
import itertools
import os

from benchmarks.chaos import tasks
from tests.support.processes import COMMAND, WorkerProcess, environment
from tests.support.proxy import Proxy
from tests.support.waiting import until

WORKER = (COMMAND, "-A", tasks.__name__, "run")
RELAY = (*WORKER, "-Q", "unused")
"""A worker that runs no task, so that killing it excuses no second run."""


async def proxies_for(settings, stack):
    """Return a proxy for each server that the settings name, by the setting's name."""
    return {
        name: await stack.enter_async_context(Proxy(url))
        for name, url in settings.items()
        if name.endswith("_url") and not url.startswith("sqlite")
    }


def through(proxies):
    return {name: proxy.url for name, proxy in proxies.items()}


class Member(WorkerProcess):
    def __init__(self, name, command, trace, settings, proxies):
        self.name, self.proxies = name, proxies
        self.is_doomed = False
        """It has been told to end, and another takes its place."""
        self.is_targeted = False
        self._was_ready = False
        program, *arguments = command
        env = environment(**settings | through(proxies))
        env |= {"CHAOS_TRACE": str(trace), "CHAOS_WORKER": name}
        super().__init__(arguments, trace.with_name(f"{name}.log"), env, program)

    @property
    def is_ready(self):
        self._was_ready = self._was_ready or "\nready\n" in self.log
        return self._was_ready

    @property
    def is_serving(self):
        return self.alive and not self.is_doomed and self.is_ready

    @property
    def is_casualty(self):
        """Whether it has ended by itself. A worker that starts in an outage is meant to."""
        status = self.process.returncode
        if status == os.EX_UNAVAILABLE and not self.is_ready:
            return False
        return not self.is_doomed or status > 0


class Fleet:
    def __init__(self, size, trace, settings, name="worker", command=WORKER, *, proxied=False):
        """If `proxied`, each member has proxies of its own, and so can be cut off alone."""
        self.members = []
        self.casualties = []
        self._size, self._command, self._trace = size, command, trace
        self._settings, self._proxied = settings, proxied
        self._names = (f"{name}-{number}" for number in itertools.count(1))
        self._spare_proxies = []
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        self._supervisor = asyncio.create_task(self._supervise())
        try:
            await self.until_whole()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info):
        self._supervisor.cancel()
        await asyncio.wait([self._supervisor])
        for member in self.members:
            member.kill()
        await self._stack.aclose()

    async def until_whole(self):
        await until(lambda: sum(each.is_serving for each in self.members) == self._size, 120)

    def kill(self):
        for member in self.members:
            if member.alive:
                member.is_doomed = True
                member.kill()

    async def _supervise(self):
        while True:
            for member in [m for m in self.members if not m.alive and not m.is_targeted]:
                self.members.remove(member)
                self._spare_proxies.append(member.proxies)
                if member.is_casualty:
                    self.casualties.append(member)
                elif not member.is_doomed:
                    await asyncio.sleep(1)
            while sum(not each.is_doomed for each in self.members) < self._size:
                proxies = await self._proxies()
                self.members.append(
                    Member(next(self._names), self._command, self._trace, self._settings, proxies)
                )
            await asyncio.sleep(0.05)

    async def _proxies(self):
        if self._spare_proxies:
            return self._spare_proxies.pop()
        return await proxies_for(self._settings, self._stack) if self._proxied else {}
