"""Broker and store URLs. No error or repr from here shows a password."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from aqworker.config import libpq
from aqworker.config.credentials import Credentials, Login
from aqworker.config.text import QUOTES, literal, unquoted

DriverName = Literal["redis", "amqp", "postgres", "sqlite"]
Topology = Literal["single", "sentinel", "cluster"]

MAX_SERVERS = 50


class _Scheme(NamedTuple):
    driver: DriverName
    plain: str
    """The scheme of one of its servers, as the client library knows it."""
    port: int
    topology: Topology = "single"
    can_store: bool = True
    equal_nodes: bool = False
    """Whether a URL may name several servers, any of which will do, each with its own login."""
    has_standbys: bool = False
    """Whether a URL may name several servers, of which the one that takes writes is used."""


_SCHEMES = {
    "redis": _Scheme("redis", "redis", 6379),
    "rediss": _Scheme("redis", "rediss", 6379),
    "redis+sentinel": _Scheme("redis", "redis", 26379, "sentinel"),
    "rediss+sentinel": _Scheme("redis", "rediss", 26379, "sentinel"),
    "redis+cluster": _Scheme("redis", "redis", 6379, "cluster"),
    "rediss+cluster": _Scheme("redis", "rediss", 6379, "cluster"),
    "amqp": _Scheme("amqp", "amqp", 5672, can_store=False, equal_nodes=True),
    "amqps": _Scheme("amqp", "amqps", 5671, can_store=False, equal_nodes=True),
    "postgresql": _Scheme("postgres", "postgresql", 5432, has_standbys=True),
}
_ALIASES = {"pyamqp": "amqp", "pyamqps": "amqps", "sentinel": "redis+sentinel"}
_ALIASES |= {"librabbitmq": "amqp"}
_ALIASES |= {name.replace("redis", "valkey"): name for name in _SCHEMES if "redis" in name}
_POSTGRES = re.compile(r"((db|sqla|sqlalchemy)\+)?(postgres(ql)?|postgis|pgsql|psql)(\+\w+)?")
"""Its schemes in libpq, SQLAlchemy, Celery and Django."""
_INSTEAD_OF = {
    r"(redis\+)?(socket|unix)": "For Redis on a socket, write unix:///path/to/redis.sock?db=0",
    r"(db|sqla|sqlalchemy)\+sqlite|sqlite\+\w+": "For SQLite, write sqlite:///path.db",
    r"(redis|amqp)\+(ssl|tls)": "For TLS, write rediss:// or amqps://",
    r"rabbit(mq)?": "For RabbitMQ, write amqp://",
    r"rpc": "For results that come back over RabbitMQ, set no store",
    r"(cache\+)?memory": "For tests, use the harness in aqworker.testing",
}
"""What to write for the schemes of kombu, Celery and SQLAlchemy."""
_HOST = re.compile(r"[\w.:%-]+")
_LOGIN_OPTION = re.compile(r"(?:^|&)((?:username|password)=[^&]*)")
_BETWEEN_URLS = re.compile(r"\s*[;,]\s*(?=[A-Za-z+]{4,15}://)")


class Server(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Url:
    """A checked URL. Two spellings of one address compare equal."""

    driver: DriverName
    addresses: tuple[str, ...] = field(repr=False)
    """What the driver connects to: for each server a URL with its password, or an absolute path."""
    masked: str
    topology: Topology = "single"
    service: str = ""
    """The name by which sentinels know the primary."""
    can_store: bool = True
    """Whether the server can look things up by key."""
    credentials: Credentials | None = None
    """Where the login comes from, if not from the URL's text."""

    @property
    def address(self) -> str:
        return self.addresses[0]

    @property
    def has_outbox(self) -> bool:
        """Whether an application's transaction on this server can hold tasks."""
        return self.driver == "postgres"

    @property
    def servers(self) -> list[Server]:
        return [
            Server(each.hostname or "", each.port or 0) for each in map(urlsplit, self.addresses)
        ]

    async def login(self, address: str | None = None) -> Login:
        """Return who to log in as just now, at one of `addresses`. Ask anew for each connection.

        A provider can take any time, so call this within a deadline.
        """
        parts = urlsplit(address or self.address)
        query = dict(parse_qsl(parts.query)) if self.driver == "redis" else {}
        username = query.get("username") or unquote(parts.username or "")
        if self.credentials is None:
            return Login(username, query.get("password") or unquote(parts.password or ""))
        login = await self.credentials.fetch()
        return Login(login.username or username, login.password)

    def shares_login_with(self, other: "Url") -> bool:
        """Whether both name the same servers, and the same user and password or none."""

        def identity(url: Url) -> set[tuple[object, ...]]:
            return {
                (each.scheme, each.netloc or each.path, *re.findall(_LOGIN_OPTION, each.query))
                for each in map(urlsplit, url.addresses)
            }

        return self.service == other.service and identity(self) == identity(other)

    def no_answer(self, timeout: float) -> str:
        """Describe a time-out, which may be the credential provider's and not the server's."""
        source = f" from it or from {self.credentials}" if self.credentials else ""
        return f"no answer{source} within {timeout:g} s"

    def parts(self) -> dict[str, object]:
        """Describe the first server, with no secret."""
        named = self.driver != "sqlite" and not self.masked.startswith("unix")
        split = urlsplit(self.address if named else self.masked)
        return {
            "transport": self.driver,
            "hostname": unquote(split.hostname or "") if named else split.path.replace("//", "/"),
            "port": split.port,
            "userid": unquote(split.username or "") or None,
            "virtual_host": unquote(split.path[1:]) if named else None,
            "ssl": split.scheme in ("rediss", "amqps")
            or bool(re.search("(^|&)sslmode=(require|verify)", split.query)),
        }

    def __str__(self) -> str:
        return self.masked


def parse_url(text: object) -> Url:
    """Check a URL, or several for one cluster.

    Raises ValueError with the end of a sentence that starts with its name.
    """
    first, *others = map(_one, _BETWEEN_URLS.split(joined(text).rstrip(";")))
    addresses = tuple(dict.fromkeys(each for url in (first, *others) for each in url.addresses))
    if len({(url.driver, url.topology, url.service) for url in (first, *others)}) > 1:
        raise ValueError("must have URLs of one kind only")
    schemes = [each for each in _SCHEMES.values() if each.driver == first.driver]
    equal_nodes = any(each.equal_nodes for each in schemes)
    takes_several = equal_nodes or any(each.has_standbys for each in schemes)
    if len(addresses) > 1 and not takes_several and first.topology == "single":
        raise ValueError(
            "can name several servers only as amqp, postgresql, redis+sentinel or redis+cluster"
        )
    if len({_shared_parts(each, equal_nodes) for each in addresses}) > 1:
        raise ValueError("must have URLs that differ only in their hosts and ports")
    if len(addresses) > MAX_SERVERS:
        raise ValueError(f"can name at most {MAX_SERVERS} servers")
    return replace(first, addresses=addresses, masked=";".join(map(str, (first, *others))))


def joined(value: object) -> str:
    """Return a URL without its quotes, or a list of URLs as one text."""
    if isinstance(value, str):
        if len(value) > 20_000:
            raise ValueError("is too long")
        value = literal(unquoted(value))
    if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        value = ";".join(value)
    if not isinstance(value, str):
        raise ValueError(f"must be a str, not {type(value).__name__}")
    if not value:
        raise ValueError("is empty. Give a URL such as redis://localhost:6379/0, or leave it out")
    return value


def _shared_parts(address: str, equal_nodes: bool) -> tuple[str, ...]:
    """Return what must be the same for all the servers of one URL."""
    parts = urlsplit(address)
    login = parts.netloc.rpartition("@")[0]
    return parts.scheme, parts.path, *(() if equal_nodes else (login, parts.query))


def _one(text: str) -> Url:
    if re.search(f"^[{QUOTES}]|^[^?]*[{QUOTES}]$", text):
        raise ValueError("has a quote at one end. Remove it")
    scheme, separator, rest = text.partition("://")
    scheme = _ALIASES.get(scheme.lower(), scheme.lower()) if separator else ""
    if _POSTGRES.fullmatch(scheme):
        return _network("postgresql", rest)
    if scheme == "sqlite":
        return _sqlite(rest)
    if scheme == "unix":
        return _unix(rest)
    if scheme in _SCHEMES:
        return _network(scheme, rest)
    found = f", not {scheme}://" if re.fullmatch(r"[a-z+]{1,20}", scheme) else ""
    hint = "".join(f". {hint}" for old, hint in _INSTEAD_OF.items() if re.fullmatch(old, scheme))
    raise ValueError(
        "must start with redis://, rediss://, redis+sentinel://, redis+cluster://, valkey://, "
        f"unix://, amqp://, amqps://, postgresql:// or sqlite:///{found}{hint}"
    )


def _sqlite(rest: str) -> Url:
    if not rest.startswith("/") or rest.endswith("/") or rest == "/:memory:" or "?" in rest:
        raise ValueError(
            "must name a file, as sqlite:///relative/path.db or sqlite:////absolute/path.db"
        )
    path = Path(os.path.expanduser(rest[1:])).resolve()  # noqa: PTH111 (which raises for ~nobody)
    return Url("sqlite", (str(path),), f"sqlite:///{path}")


def _unix(rest: str) -> Url:
    credentials, at, location = ("", "", rest) if rest.startswith("/") else rest.rpartition("@")
    if not location.startswith("/") or re.search("[/?#]", credentials) or "#" in location:
        raise ValueError("must name a socket, as unix:///path/to/redis.sock?db=0")
    masked = f"unix://{':***@' * bool(at)}{location.partition('?')[0]}"
    return Url("redis", (f"unix://{rest}",), masked)


def _network(name: str, rest: str) -> Url:
    scheme = _SCHEMES[name]
    credentials, _, location = rest.rpartition("@")
    if re.search(r"\s#", location):
        raise ValueError("has a comment after it. Remove the comment")
    if re.search("[/?#]", credentials) or "#" in location:
        # Read by the rules, part of the password would become the host.
        raise ValueError(
            "is ambiguous. In a user name, password or virtual host, "
            "write / as %2F, ? as %3F, # as %23 and @ as %40"
        )
    location, _, query = location.partition("?")
    hosts, _, path = location.partition("/")
    if ";" in location:
        raise ValueError("must have a whole URL after each ;. In a virtual host, write ; as %3B")
    if scheme.topology == "cluster" and re.search("(^|&)db=", query):
        raise ValueError("must have no db=, since a cluster has only one database")
    if scheme.driver == "postgres":
        credentials, hosts, path, query = libpq.normalize(
            libpq.Parts(credentials, hosts, path, query)
        )
    servers = [_server(name, host.strip(), alone="," not in hosts) for host in hosts.split(",")]
    service = ""
    if scheme.driver == "redis":
        service, path = _redis_path(scheme, path)
    elif scheme.driver == "amqp":
        path = path or "/"

    if "\ufffd" in unquote(credentials):
        raise ValueError("has a % in its user name or password that is no escape. Write it as %25")
    user, _, password = (quote(unquote(part), safe="") for part in credentials.partition(":"))
    if scheme.driver == "redis" and user and not password:
        raise ValueError(
            "has a user but no password. Write redis://:password@host, "
            "or ?username=name if a credential provider gives the password"
        )

    def login(secret: str) -> str:
        return f"{user}:{secret}@" if password else f"{user}@" if user else ""

    tail = f"{path}?{query}" if query else path
    return Url(
        scheme.driver,
        tuple(f"{scheme.plain}://{login(password)}{server}/{tail}" for server in servers),
        f"{name}://{login('***')}{','.join(map(str, servers))}/{service and f'{service}/'}{path}",
        scheme.topology,
        unquote(service),
        scheme.can_store,
    )


def _server(scheme: str, text: str, alone: bool) -> Server:
    try:
        parts = urlsplit(f"//{text}")
        host, port = parts.hostname or ("localhost" if alone else ""), parts.port
    except ValueError:
        host = ""  # the library's message quotes the text, which may be a misplaced password
    if not _HOST.fullmatch(host) or port == 0:
        raise ValueError(f"has a bad host or port. Write {scheme}://user:password@host:port")
    return Server(host, port or _SCHEMES[scheme].port)


def _redis_path(scheme: _Scheme, path: str) -> tuple[str, str]:
    """Return the sentinels' name for the primary, if there are any, and the database."""
    service = ""
    if scheme.topology == "sentinel":
        service, _, path = path.partition("/")
        if not service or service.isdecimal():
            raise ValueError("must name the primary, as in redis+sentinel://host1,host2/mymaster/0")
    if not re.fullmatch(r"\d{0,9}/?", path):
        raise ValueError("must end with a database number, as in redis://localhost:6379/0")
    if (database := int(path.strip("/") or 0)) and scheme.topology == "cluster":
        raise ValueError("must have no database number, since a cluster has only one database")
    return service, str(database)
