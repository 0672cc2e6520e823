"""Tasks for the tests of workflows."""

import asyncio

from aqworker import Retry, StepFailure, current_job


class Steps:
    """Coroutine tasks for a worker in the test's own process."""

    def __init__(self, app):
        self.ran, self.alerts, self.gate = [], [], asyncio.Event()

        @app.task
        async def same(value):
            self.ran.append(value)
            return value

        @app.task
        async def held(value):
            self.ran.append(value)
            await self.gate.wait()
            return value

        @app.task(retry=Retry(2, backoff=0))
        async def broken(value=None):
            raise ValueError(f"attempt {current_job().attempt}")

        @app.task
        async def alert(failure: StepFailure, label: str = "") -> None:
            self.alerts.append((label, failure))

        self.same, self.held, self.broken, self.alert = same, held, broken, alert
