"""Keeping the screen's list of jobs, and the selected job, up to date."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from aqworker.errors import AqworkerError
from aqworker.monitor.job_filters import JobFilter
from aqworker.monitor.job_views import JobView
from aqworker.monitor.jobs import Arguments, JobFinder, JobList

ROWS = 100

_INTERVAL = 0.5
_TYPING_PAUSE = 0.15
_LONG_SEARCH = 5.0
_REST = 3
"""An answer that was slow to find is kept for this many times as long."""


class JobFeed:
    """Each `follow_` method runs until it is cancelled, and calls `on_change` as it learns more."""

    def __init__(self, finder: JobFinder, on_change: Callable[[], None]) -> None:
        self._finder = finder
        self._on_change = on_change
        self.found: JobList | None = None
        self.error: AqworkerError | None = None
        self.is_live = True
        """False after a long search, which is not repeated."""
        self.job: JobView | None = None
        self.arguments = Arguments(None)

    async def follow_list(self, search: str, state: str, before: str) -> None:
        self.found, self.error, self.is_live = None, None, True
        await asyncio.sleep(_TYPING_PAUSE if search else 0)
        while self.is_live:
            began = time.monotonic()
            try:
                await self._search(JobFilter.typed(search, state), before)
            except AqworkerError as error:
                self.error, self.is_live = error, True
                self._on_change()
            await _rest(began)

    async def follow_job(self, id: str) -> NoReturn:
        self.job, self.arguments = None, Arguments(None)
        while True:
            began = time.monotonic()
            try:
                job = await self._finder.look_up(id)
                if job and not (self.job and self.job.args == job.args):
                    self.arguments = await self._finder.arguments(id)
                self.job = job
            except AqworkerError:
                pass  # the list's row is shown instead, and the screen reports an outage
            self._on_change()
            await _rest(began)

    async def _search(self, wanted: JobFilter, before: str) -> None:
        """A refresh leaves the old list on the screen, unless it takes long."""
        is_first, began, jobs = self.found is None, time.monotonic(), list[JobView]()
        while True:
            found = await self._finder.find(wanted, before, ROWS - len(jobs))
            jobs = found.jobs = jobs + found.jobs
            if wanted.search and found.timed_out and time.monotonic() - began > _LONG_SEARCH:
                self.is_live = False
            if is_first or not (found.timed_out and self.is_live):
                self.found, self.error = found, None
                self._on_change()
            if not (found.timed_out and found.next):
                return
            before = found.next


async def _rest(began: float) -> None:
    await asyncio.sleep(max(_INTERVAL, _REST * (time.monotonic() - began)))
