"""Broker and store URLs. No error or repr from here shows a password."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import SplitResult, quote, unquote, urlsplit

Driver = Literal["redis", "amqp", "sqlite"]

_AMQP_SCHEMES = {"amqp": "amqp", "amqps": "amqps", "pyamqp": "amqp", "pyamqps": "amqps"}
_DEFAULT_PORTS = {"redis": 6379, "rediss": 6379, "amqp": 5672, "amqps": 5671}
_HOST = re.compile(r"[\w.:%-]+")


@dataclass(frozen=True, slots=True)
class Url:
    """A checked URL. Two spellings of one address compare equal."""

    driver: Driver
    address: str = field(repr=False)
    """What the driver connects to: a URL with its password, or an absolute path."""
    masked: str

    @property
    def can_store(self) -> bool:
        """Whether the server can look things up by key."""
        return self.driver != "amqp"

    def parts(self) -> dict[str, object]:
        """Describe the server, with no secret."""
        split = urlsplit(self.masked)
        named = self.driver != "sqlite" and split.scheme != "unix"
        return {
            "transport": self.driver,
            "hostname": split.hostname if named else split.path.replace("//", "/"),
            "port": split.port,
            "userid": unquote(split.username or "") or None,
            "virtual_host": unquote(split.path[1:]) if named else None,
            "ssl": split.scheme in ("rediss", "amqps"),
        }

    def __str__(self) -> str:
        return self.masked


def parse_url(text: object) -> Url:
    """Check a URL. Raises ValueError with the end of a sentence that starts with its name."""
    if not isinstance(text, str):
        raise ValueError(f"must be a str, not {type(text).__name__}")
    scheme, separator, rest = text.strip().partition("://")
    scheme = scheme.lower() if separator else ""
    if scheme == "sqlite":
        return _sqlite(rest)
    if scheme == "unix":
        return _unix(rest)
    if scheme in ("redis", "rediss"):
        return _network("redis", scheme, rest)
    if scheme in _AMQP_SCHEMES:
        return _network("amqp", _AMQP_SCHEMES[scheme], rest)
    found = f", not {scheme}://" if re.fullmatch(r"[a-z+]{1,20}", scheme) else ""
    raise ValueError(
        f"must start with redis://, rediss://, unix://, amqp://, amqps:// or sqlite:///{found}"
    )


def _sqlite(rest: str) -> Url:
    if not rest.startswith("/") or rest.endswith("/") or rest == "/:memory:" or "?" in rest:
        raise ValueError(
            "must name a file, as sqlite:///relative/path.db or sqlite:////absolute/path.db"
        )
    path = Path(os.path.expanduser(rest[1:])).resolve()  # noqa: PTH111 (which raises for ~nobody)
    return Url("sqlite", str(path), f"sqlite:///{path}")


def _unix(rest: str) -> Url:
    credentials, at, location = ("", "", rest) if rest.startswith("/") else rest.rpartition("@")
    if not location.startswith("/") or re.search("[/?#]", credentials) or "#" in location:
        raise ValueError("must name a socket, as unix:///path/to/redis.sock?db=0")
    masked = f"unix://{':***@' * bool(at)}{location.partition('?')[0]}"
    return Url("redis", f"unix://{rest}", masked)


def _network(driver: Driver, scheme: str, rest: str) -> Url:
    credentials, _, location = rest.rpartition("@")
    if re.search("[/?#]", credentials) or "#" in location:
        # Read by the rules, part of the password would become the host.
        raise ValueError(
            "is ambiguous. In a user name, password or virtual host, "
            "write / as %2F, ? as %3F, # as %23 and @ as %40"
        )
    parts, server = _split_location(scheme, location)
    path = parts.path
    if driver == "redis":
        if not re.fullmatch(r"/?|/\d{1,9}/?", path):
            raise ValueError("must end with a database number, as in redis://localhost:6379/0")
        path = f"/{int(path.strip('/') or 0)}"
    elif path in ("", "/"):
        path = "//"

    user, _, password = (quote(unquote(part), safe="") for part in credentials.partition(":"))
    query = f"?{parts.query}" if parts.query else ""

    def spell(secret: str) -> str:
        login = f"{user}:{secret}@" if password else f"{user}@" if user else ""
        return f"{scheme}://{login}{server}{path}"

    if driver == "redis" and user and not password:
        raise ValueError("has a user but no password. Write redis://:password@host")
    return Url(driver, spell(password) + query, spell("***"))


def _split_location(scheme: str, location: str) -> tuple[SplitResult, str]:
    try:
        parts = urlsplit(f"//{location}")
        host, port = parts.hostname or "localhost", parts.port
    except ValueError:
        host = ""  # the library's message quotes the text, which may be a misplaced password
    if not _HOST.fullmatch(host) or port == 0:
        raise ValueError(f"has a bad host or port. Write {scheme}://user:password@host:port")
    port = port or _DEFAULT_PORTS[scheme]
    return parts, f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
