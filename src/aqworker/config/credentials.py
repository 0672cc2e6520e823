"""Logins that change while a process runs, such as a cloud's short-lived tokens."""

import asyncio
import contextlib
import importlib.util
import inspect
import os
import re
import sys
import time
import traceback
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any, Self

from aqworker.config import plugins
from aqworker.errors import BrokerUnavailable, ImproperlyConfigured
from aqworker.runtime import green

LOGIN_INTERVAL = 30.0
"""How often a provider is asked for a newer login. Entra's comes minutes before it is needed."""

_KINDS = "a function, a redis-py CredentialProvider, or module:name for one of those"
_HUNG_AFTER = 60.0


@dataclass(frozen=True, slots=True)
class Login:
    username: str = ""
    password: str = field(default="", repr=False)


class Credentials:
    """The value of `broker_credentials` or `store_credentials`. Its repr shows only a name."""

    def __init__(self, provider: Any) -> None:
        self._provider = provider
        self.origin = self.reference or _module_being_imported()
        """What another process must import to get this provider: its name, or else a module."""
        self._has_worked = False
        self._call: Future[Any] | None = None
        self._called_at, self._called_in = 0.0, 0

    @classmethod
    def read(cls, value: object) -> "Credentials":
        """No error quotes the value, which may be a misplaced password."""
        if isinstance(value, Credentials):
            return value
        name = isinstance(value, str) and re.fullmatch(r"(\w+)[\w.]*:[\w.]+", value)
        # `user:password` looks like a name too, so the module must exist.
        is_name = name and (name[1] in sys.modules or importlib.util.find_spec(name[1]))
        if not (is_name or _is_provider(value)):
            raise ValueError(
                f"must be {_KINDS}, whose module can be imported. A fixed password goes in the URL"
            )
        return cls(value)

    @property
    def reference(self) -> str | None:
        """The `module:name` by which another process can import the provider, if it has one."""
        if isinstance(provider := self._provider, str):
            return provider
        if inspect.isfunction(provider) and not re.search("<|^__main__:", str(self)):
            return str(self)
        return None

    async def fetch(self) -> Login:
        """Ask the provider. Raises BrokerUnavailable if it fails, since it may well recover."""
        try:
            is_async = inspect.iscoroutinefunction(self._provider)
            answer = self._provider() if is_async else await self._call_in_thread()
            if inspect.isawaitable(answer):
                answer = await answer
        except ImproperlyConfigured:
            raise
        except Exception as error:
            # Not its message: an HTTP client's error may quote the request, with the secret.
            problem = f"the credential provider {self} raised {type(error).__name__}"
            raise BrokerUnavailable(problem) from error
        match answer:
            case str(password) | [str(password)] | [None, str(password)]:
                username = ""
            case [str(username), str(password)]:
                pass
            case _:
                parts = answer if isinstance(answer, list | tuple) else [answer]
                raise (BrokerUnavailable if self._has_worked else ImproperlyConfigured)(
                    f"the credential provider {self} must return a password or (username, password)"
                    f" as str, not {', '.join(type(each).__name__ for each in parts)}"
                )
        self._has_worked = True  # so a later bad answer is an outage, like an exception
        return Login(username, password)

    async def _call_in_thread(self) -> Any:
        """Callers share a call that is under way, so a slow provider does not pile up threads."""
        is_recent = (
            self._called_in == os.getpid() and time.monotonic() < self._called_at + _HUNG_AFTER
        )
        if self._call is not None and not self._call.done() and is_recent:
            answer = await asyncio.wrap_future(self._call)
            if not inspect.isawaitable(answer):  # which only its own caller can await
                return answer
        call: Future[Any] = Future()
        call.set_running_or_notify_cancel()  # so that one caller's timeout does not cancel it
        self._call, self._called_at, self._called_in = call, time.monotonic(), os.getpid()

        def run() -> None:
            try:
                call.set_result(self._call_provider())
            except Exception as error:
                call.set_exception(error)

        green.start_thread(run, "aqworker-credentials")
        return await asyncio.wrap_future(call)

    def _call_provider(self) -> Any:
        provider = self._provider
        if isinstance(provider, str):
            provider = plugins.load("the credential provider", provider)
            if not _is_provider(provider):
                raise ImproperlyConfigured(f"the credential provider {self} must be {_KINDS}")
        if not hasattr(provider, "get_credentials"):
            return provider()
        # The plain method first: some providers' async one blocks the event loop.
        with contextlib.suppress(NotImplementedError):
            return provider.get_credentials()
        return provider.get_credentials_async()

    def __repr__(self) -> str:
        if isinstance(provider := self._provider, str):
            return provider
        named = provider if isinstance(provider, FunctionType | MethodType) else type(provider)
        return f"{named.__module__}:{named.__qualname__}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Credentials) and self._provider == other._provider

    def __hash__(self) -> int:
        return hash(repr(self))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a provider holds locks and sockets


def _module_being_imported() -> str | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    names = (
        frame.f_globals.get("__name__") for frame in frames if frame.f_code.co_name == "<module>"
    )
    name = next(names, None)
    return None if name == "__main__" else name  # a script may start its work when imported


def _is_provider(value: object) -> bool:
    return not inspect.isclass(value) and (callable(value) or hasattr(value, "get_credentials"))
