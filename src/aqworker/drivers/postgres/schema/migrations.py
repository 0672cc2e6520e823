"""Checking, creating and upgrading the schema."""

import contextlib
from collections.abc import Iterator

from aqworker.config.urls import Url
from aqworker.drivers.postgres.connection import refusals
from aqworker.drivers.postgres.connection.dialer import Dialer
from aqworker.drivers.postgres.connection.link import Link
from aqworker.drivers.postgres.schema import script
from aqworker.errors import BrokerUnavailable, ImproperlyConfigured
from aqworker.runtime.timing import Deadline

_OLDEST_SERVER = 13


async def ensure_schema(link: Link, url: Url) -> None:
    """Create a missing schema. An upgrade would stop older workers, so it is left to `migrate`."""
    with _explained(url):
        version = await _installed(link, url) or await _install(link, url)
    check_version(version, url)


def check_version(version: int, url: Url) -> None:
    """Raise ImproperlyConfigured unless this release works with that version of the schema."""
    found = f"the schema aqworker in {url} has version {version}, and this release of aqworker"
    if version < script.VERSION:
        raise ImproperlyConfigured(
            f"{found} needs version {script.VERSION}. Run `aqworker migrate`"
        )
    if version > script.VERSION:
        raise ImproperlyConfigured(f"{found} knows only version {script.VERSION}. Upgrade aqworker")


async def read_version(link: Link) -> int:
    return await link.fetchval("SELECT max(version) FROM aqworker.migrations") or 0


async def migrate(url: Url, timeout: float) -> int:
    """Create or upgrade the schema, however long it takes. Return its former version, or 0."""
    dialer = Dialer(url, timeout)
    dialer.statement_timeout = 0
    try:
        async with Deadline(timeout):
            link = await dialer.open()
    except TimeoutError:
        raise BrokerUnavailable(f"cannot reach {url}: {url.no_answer(timeout)}") from None
    try:
        with _explained(url):
            if (version := await _installed(link, url)) < script.VERSION:
                await _install(link, url)
            else:
                check_version(version, url)
            return version
    finally:
        link.terminate()


async def _installed(link: Link, url: Url) -> int:
    if (server := link.get_server_version().major) < _OLDEST_SERVER:
        raise ImproperlyConfigured(
            f"{url} runs PostgreSQL {server}. Use PostgreSQL {_OLDEST_SERVER} or later"
        )
    try:
        return await read_version(link)
    except refusals.FAILURES as error:
        if refusals.code_of(error) in refusals.NO_SCHEMA:
            return 0
        raise


async def _install(link: Link, url: Url) -> int:
    try:
        await link.fetch(script.script())
    except refusals.FAILURES as error:
        if not refusals.code_of(error).startswith("42"):  # no right, or a name that is taken
            raise
        raise ImproperlyConfigured(
            f"cannot create or upgrade the schema aqworker in {url}: {refusals.text_of(error)}. "
            "Run `aqworker migrate` as a role that may, or apply what `aqworker migrate --sql` "
            "prints. Then run SELECT aqworker.grant_to('<this role>')"
        ) from None
    return await _installed(link, url)


@contextlib.contextmanager
def _explained(url: Url) -> Iterator[None]:
    try:
        yield
    except refusals.FAILURES as error:
        explain = refusals.explain if refusals.is_answer(error) else refusals.explain_login
        raise explain(url, error) from None
