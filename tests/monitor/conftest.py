import asyncio
import math
from types import SimpleNamespace

import pytest

from aqworker import current_job


@pytest.fixture(autouse=True)
def no_answer_is_reused(monkeypatch):
    """Or a stall of the machine would make the API repeat an old answer."""
    monkeypatch.setattr("aqworker.monitor.web.api.routing._SLOW", math.inf)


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

    @app.task(name="listen")
    async def listen(signal: str) -> None:
        await current_job().wait_for(signal, timeout="1d")

    app.conf.worker_shutdown_timeout = 0
    return SimpleNamespace(greet=greet, hold=hold, listen=listen, welcome=welcome)
