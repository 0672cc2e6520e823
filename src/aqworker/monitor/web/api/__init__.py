"""The JSON API under the dashboard, with a file for each page. docs/dashboard-api.md lists it."""

from starlette.routing import Route

from aqworker.monitor.monitor import Monitor
from aqworker.monitor.web.api.dead_letters import DeadLettersApi
from aqworker.monitor.web.api.delayed import DelayedApi
from aqworker.monitor.web.api.jobs import JobsApi
from aqworker.monitor.web.api.overview import OverviewApi
from aqworker.monitor.web.api.queues import QueuesApi
from aqworker.monitor.web.api.schedules import SchedulesApi
from aqworker.monitor.web.api.workers import WorkersApi
from aqworker.monitor.web.api.workflows import WorkflowsApi


def routes(monitor: Monitor, read_only: bool) -> list[Route]:
    return [
        *OverviewApi(monitor, read_only).routes(),
        *DeadLettersApi(monitor).routes(),
        *DelayedApi(monitor).routes(),
        *JobsApi(monitor).routes(),
        *QueuesApi(monitor).routes(),
        *SchedulesApi(monitor).routes(),
        *WorkersApi(monitor).routes(),
        *WorkflowsApi(monitor).routes(),
    ]
