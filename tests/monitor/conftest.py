import asyncio
from types import SimpleNamespace

import pytest

from aqworker import current_job


@pytest.fixture
def tasks(app):
    """`greet` fails until its text is in `welcome`."""
    welcome = set()

    @app.task(name="greet")
    async def greet(text: str) -> str:
        if text not in welcome:
            raise ValueError(f"unwelcome: {text}")
        return f"hello {text}"

    @app.task(name="hold")
    async def hold() -> None:
        current_job().progress(3, 4, "nearly there")
        await asyncio.Event().wait()

    app.conf.worker_shutdown_timeout = 0
    return SimpleNamespace(greet=greet, hold=hold, welcome=welcome)
