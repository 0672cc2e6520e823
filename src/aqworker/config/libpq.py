"""The many spellings of a PostgreSQL URL, brought to one. No error quotes a value."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, unquote_plus, urlencode

_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_YES_OR_NO = dict.fromkeys(("true", "yes", "on", "1"), True)
_YES_OR_NO |= dict.fromkeys(("false", "no", "off", "0"), False)

_PLACE = "host port dbname user password"
_KEPT = (
    "application_name connect_timeout options passfile pgbouncer krbsrvname sslmode sslrootcert "
    "sslcert sslkey sslpassword sslcrl sslnegotiation ssl_min_protocol_version "
    "ssl_max_protocol_version"
)
_FOR_OTHER_CLIENTS = re.compile(
    r"keepalives(_\w+)?|tcp_user_timeout|client_encoding|fallback_application_name|sslcompression"
    r"|(prepared_)?statement_cache_size|prepare_threshold|async_fallback"
    r"|schema|connection_limit|pool_timeout|supa"
)
"""These tune the application's own client, which shares the URL. Ours has nothing like them."""
_CHOICES = {
    "sslmode": _SSL_MODES,
    "ssl": (*_SSL_MODES, *_YES_OR_NO),
    "pgbouncer": tuple(_YES_OR_NO),
    "channel_binding": ("disable", "prefer", "require"),
    "gssencmode": ("disable", "prefer"),
    "target_session_attrs": ("any", "read-write", "primary"),
}


class Parts(NamedTuple):
    """The parts of `login@hosts/database?query`, each with its percent escapes."""

    login: str
    hosts: str
    database: str
    query: str


def normalize(parts: Parts) -> Parts:
    """Say in its own place what the query or libpq's variables say of the server and the login.

    The folder of a Unix socket becomes a host that starts with %2F.
    """
    options = _read(parts.query)
    user, _, password = parts.login.partition(":")
    user = _escaped(options.pop("user", "")) or user or _escaped(os.environ.get("PGUSER", ""))
    password = _escaped(options.pop("password", "")) or password
    database = options.pop("dbname", "") or unquote(parts.database) or os.environ.get("PGDATABASE")
    hosts = _hosts(options.pop("host", "") or unquote(parts.hosts), options.pop("port", ""))
    _settle_tls(options)
    if _YES_OR_NO[options.pop("pgbouncer", "no")]:
        options["pgbouncer"] = "true"
    kept = sorted(each for each in options.items() if each[0] in _KEPT.split())
    query = urlencode(kept, safe="/", quote_via=quote)
    return Parts(f"{user}:{password}", hosts, _escaped(database or unquote(user)), query)


def _read(query: str) -> dict[str, str]:
    known = dict.fromkeys([*_PLACE.split(), *_KEPT.split(), *_CHOICES])
    options: dict[str, str] = {}
    for name, _, text in (pair.partition("=") for pair in query.split("&") if pair):
        value = unquote(text) if name.endswith("password") else unquote_plus(text)
        if name not in known and not _FOR_OTHER_CLIENTS.fullmatch(name):
            is_quotable = name.isidentifier() and "password=" not in query  # or it may be its end
            raise ValueError(
                f"has an option that aqworker cannot honour{f', {name}' * is_quotable}. "
                f"It takes {', '.join(known)}"
            )
        if name in _CHOICES and (value := value.lower()) not in _CHOICES[name]:
            raise ValueError(f"has a bad {name}. It must be one of {', '.join(_CHOICES[name])}")
        if name == "connect_timeout" and not re.fullmatch(r"[0-9]{1,9}", value):
            raise ValueError("has a bad connect_timeout. It must be a whole number of seconds")
        if name == "host" and name in options:  # SQLAlchemy's way to name several
            value = f"{options[name]},{value}"
        if value:
            options[name] = value
    return options


def _hosts(hosts: str, ports: str) -> str:
    default_port = ports or os.environ.get("PGPORT", "")
    if re.fullmatch(r"(:\d+)?", hosts):
        sockets = "/var/run/postgresql" if Path("/var/run/postgresql").is_dir() else "/tmp"
        hosts = (os.environ.get("PGHOST") or sockets) + hosts
    names, numbers = hosts.split(","), default_port.split(",")
    if len(numbers) not in (1, len(names)):
        raise ValueError("must have one port, or one for each host")
    servers = []
    for name, number in zip(names, numbers * len(names), strict=False):
        host, port = name.strip(), ""
        if host.count(":") > 1 and not host.startswith(("[", "/")):
            host = f"[{host}]"
        elif match := re.fullmatch(r"(.*):(\d+)", host):
            host, port = match.groups()
        if host.startswith("/"):
            host = _escaped(host.rstrip("/") or "/")
        elif re.search("[/?#@]", host + number):
            raise ValueError("has a bad host or port. Write postgresql://user:password@host:port")
        servers.append(f"{host}:{port or number}" if port or number else host)
    return ",".join(servers)


def _settle_tls(options: dict[str, str]) -> None:
    """Wherever a URL asks for security without an `sslmode`, the certificate is fully verified."""
    if ssl := options.get("ssl"):
        mode = ssl if ssl in _SSL_MODES else "verify-full" if _YES_OR_NO[ssl] else "disable"
        options.setdefault("sslmode", mode)
    if "sslrootcert" in options:
        options.setdefault("sslmode", "verify-full")
    # asyncpg has no channel binding. A verified certificate keeps out the same impostor.
    if options.get("channel_binding") == "require" or options.get("sslrootcert") == "system":
        if options.get("sslmode") == "disable":
            raise ValueError("has sslmode=disable, and another option that needs TLS")
        options["sslmode"] = "verify-full"


def _escaped(text: str) -> str:
    return quote(text, safe="").replace("~", "%7E")
