"""Asking the application's credential provider while the worker is too busy to do so.

A short-lived process does it, which keeps the application out of the liveness process.
"""

import asyncio
import contextlib
import gc
import importlib
import os
import signal
import subprocess
import sys

from msgspec import DecodeError, Struct, json

from aqworker.config.credentials import Credentials, Login
from aqworker.config.urls import Server

_PATIENCE = 60
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main()"


class Access(Struct):
    """What the application's functions last returned. The liveness process cannot call them."""

    login: Login = Login()
    asked_at: float = 0
    addresses: dict[str, Server] = {}

    def update(self, other: "Access") -> None:
        self.addresses = other.addresses
        if other.asked_at >= self.asked_at:
            self.login, self.asked_at = other.login, other.asked_at


async def fetch_login(origin: str, masked_url: str) -> Login | None:
    """`origin` is from `Credentials.origin`. Returns None if no login could be had."""
    with contextlib.suppress(OSError, DecodeError):
        arguments = ("-c", _BOOTSTRAP, origin, masked_url, *sys.path)
        process = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        try:
            output, _ = await process.communicate()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        return json.decode(output, type=Login)
    return None


def main() -> None:
    """Write the provider's login to stdout as JSON, and exit."""
    from aqworker.config.settings import Settings

    signal.alarm(_PATIENCE)
    origin, masked_url = sys.argv[1:3]
    answer = os.dup(1)
    os.dup2(2, 1)  # the application may print
    credentials = Credentials(origin)
    if ":" not in origin:  # the provider has no name, so find the settings that hold it
        importlib.import_module(origin)
        settings = [each for each in gc.get_objects() if type(each) is Settings]
        urls = [url for each in settings for url in (each.broker, each.store) if url]
        credentials = {url.masked: url.credentials for url in urls if url.credentials}[masked_url]
    os.write(answer, json.encode(asyncio.run(credentials.fetch())))
    os._exit(0)  # whatever threads the application has started
