"""Opening connections to whichever of a URL's servers takes writes."""

import os
import ssl
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import asyncpg

from aqworker.config.credentials import Login
from aqworker.config.urls import Url
from aqworker.drivers.postgres.connection.link import Link
from aqworker.drivers.postgres.connection.refusals import FAILURES, ReadOnly, explain_login
from aqworker.errors import AqworkerError, BrokerUnavailable, ImproperlyConfigured, ServerDown
from aqworker.runtime.timing import Deadline

_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_GRACE = 1.0
"""How much longer than we wait the server lets a statement run, where we cannot cancel it."""


class Dialer:
    def __init__(self, url: Url, timeout: float) -> None:
        self.url, self.timeout = url, timeout
        self.statement_timeout = timeout + _GRACE
        self.options = dict(parse_qsl(urlsplit(url.address).query))
        self._assumes_pooler = "pgbouncer" in self.options
        self.is_pooled: bool | None = None
        """Whether the latest connection led to a pooler. None before the first."""
        self.peer: str | None = None
        """The IP address to which the latest connection led."""
        self._addresses = list(url.addresses)  # the likeliest first

    async def open(self) -> Link:
        """Connect and log in. Raises only aqworker's own errors. Call it within a deadline."""
        login = await self.url.login()
        errors: list[AqworkerError] = []
        for address in tuple(self._addresses):
            try:
                return await self._open(address, login)
            except (BrokerUnavailable, ImproperlyConfigured) as error:
                errors.append(error)
        # A server that is up has more to say than one that is down.
        raise min(errors, key=lambda e: (isinstance(e, ServerDown), not isinstance(e, ReadOnly)))

    async def _open(self, address: str, login: Login) -> Link:
        share = self.timeout / len(self._addresses)  # so that a silent host leaves the rest time
        patience = min(float(self.options.get("connect_timeout", 0)) or share, share)
        link = None
        try:
            async with Deadline(patience):
                link = await self._connect(address, login)
                if not await link.set_up(self.statement_timeout, self._assumes_pooler):
                    raise ReadOnly(self.url)
        except BaseException as error:
            if link is not None:
                link.terminate()
            if isinstance(error, TimeoutError):
                raise BrokerUnavailable(
                    f"cannot reach {self.url}: no answer within {patience:g} s"
                ) from None
            if isinstance(error, (*FAILURES, ValueError)) and not isinstance(error, AqworkerError):
                raise explain_login(self.url, error) from None
            raise
        self._addresses.sort(key=lambda each: each != address)
        self.is_pooled, self.peer = link.is_pooled, link.peer
        return link

    async def _connect(self, address: str, login: Login) -> Link:
        # asyncpg sends any option that it does not know to the server, as a setting.
        options = {"application_name": os.environ.get("PGAPPNAME", "aqworker")} | self.options
        for ours in ("pgbouncer", "connect_timeout"):
            options.pop(ours, None)
        if options.get("sslmode") == "verify-full" and _trusts_system(options.get("sslrootcert")):
            options["sslrootcert"] = ssl.get_default_verify_paths().cafile or "system"
        for name in _FILES:
            if name in options and not os.access(options[name], os.R_OK):
                raise ValueError(f"its {name} must be a file that this user can read")
        link: Link = await asyncpg.connect(
            f"{address.partition('?')[0]}?{urlencode(options, quote_via=quote)}",
            user=login.username or None,
            password=login.password or None,
            timeout=None,  # type: ignore[call-overload]  # ours counts only while the loop turns
            connection_class=Link,
            max_cached_statement_lifetime=0,
        )
        return link


def _trusts_system(root: str | None) -> bool:
    """Where libpq would find no authority and give up, the system's authorities are used."""
    if root := root or os.environ.get("PGSSLROOTCERT"):
        return root == "system"
    return not os.access(os.path.expanduser("~/.postgresql/root.crt"), os.R_OK)  # noqa: PTH111
