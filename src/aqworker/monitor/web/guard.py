"""Who may use the dashboard, and from where."""

import inspect
import ipaddress
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from aqworker.errors import ImproperlyConfigured

Authorize = Callable[[Request], bool | Awaitable[bool]]
"""A function or coroutine that takes a request, and says whether it may use the dashboard."""


class Guard:
    def __init__(
        self,
        token: str | None,
        authorize: Authorize | None,
        unauthenticated: bool,
        hosts: Iterable[str],
        read_only: bool,
    ) -> None:
        if [token is not None, authorize is not None, unauthenticated is True].count(True) != 1:
            raise ImproperlyConfigured(
                "a dashboard needs exactly one of token=, authorize= and unauthenticated=True"
            )
        if token is not None and not re.fullmatch(r"[!-~]+", token := str(token).strip()):
            raise ImproperlyConfigured("the dashboard's token must be ASCII text with no spaces")
        self.read_only = read_only
        self._token = token
        self._authorize = authorize
        self._hosts = {_host_name(each) for each in ([hosts] if isinstance(hosts, str) else hosts)}

    async def check(self, request: Request, has_data: bool) -> None:
        """Raise HTTPException unless the request may go on. The page itself holds no data."""
        self._check_host(request)
        if has_data:
            self._check_origin(request)
            self._check_token(request)
        if self._authorize is not None:
            allowed = self._authorize(request)
            if not (await allowed if inspect.isawaitable(allowed) else allowed):
                raise HTTPException(403, "you are not allowed to use this dashboard")
        if request.method not in ("GET", "HEAD"):
            if self.read_only:
                raise HTTPException(403, "this dashboard is read-only")
            # Against CSRF: forms cannot send this type, and scripts need a CORS preflight.
            if not request.headers.get("content-type", "").lower().startswith("application/json"):
                raise HTTPException(415, "send JSON, with Content-Type: application/json")

    def _check_host(self, request: Request) -> None:
        """Against DNS rebinding, which needs a host name. An IP address is always safe."""
        name = _host_name(request.headers.get("host", ""))
        if not (name == "localhost" or name in self._hosts or _is_address(name)):
            raise HTTPException(
                421, f"the host {name!r} is not allowed. Name it with --allow-host, or in hosts="
            )

    def _check_origin(self, request: Request) -> None:
        site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
        if site is not None:  # set by the browser, so it holds behind a proxy that rewrites Host
            ours = site in ("same-origin", "none")
        else:
            ours = origin is None or origin.partition("://")[2] == request.headers.get("host")
        if not ours:
            raise HTTPException(403, "requests from other sites are refused")

    def _check_token(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._token is not None and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(given.strip(" ").encode(), self._token.encode())
        ):
            raise HTTPException(
                401, "send the token, as Authorization: Bearer", {"WWW-Authenticate": "Bearer"}
            )


def _host_name(text: str) -> str:
    text = text.strip()
    try:
        return (urlsplit(text if "://" in text else f"//{text}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
