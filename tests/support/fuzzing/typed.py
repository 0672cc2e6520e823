"""Text that a person has typed, or that a page has handed out to be given back."""

import base64
import math
import re
from contextlib import suppress
from datetime import UTC
from pathlib import Path

from aqworker import ImproperlyConfigured, InvalidArgument
from aqworker.config import units
from aqworker.config.cron import read_cron
from aqworker.config.routes import read_queues, read_routes
from aqworker.config.urls import parse_url
from aqworker.drivers.postgres.names import escaped, unescaped
from aqworker.drivers.scans import ScanPosition
from aqworker.formats import lineage
from aqworker.formats.search import Search, fold
from aqworker.history import cursors
from aqworker.monitor.job_filters import JobFilter
from aqworker.worker.node import expand_path, node_name


def _text(data):
    return data.decode(errors="surrogateescape")


def setting(data):
    typed = _text(data)
    for reader in (units.rate, units.seconds, units.size, units.count, units.kibibytes, units.port):
        with suppress(ValueError):
            assert 0 <= reader(typed) < math.inf
    for reader in (read_queues, read_routes):
        with suppress(ValueError, ImproperlyConfigured):
            reader(typed)
    with suppress(ImproperlyConfigured):
        node = node_name(typed)
        assert all(node.rpartition("@"))
        assert node_name(node.replace("%", "%%")) == node.strip()
        assert expand_path("logs/%p.log", node).parent == Path("logs")


def url(data):
    typed = _text(data)
    with suppress(ValueError):
        read = parse_url(typed)
        has_password = re.match(r"(redis|amqp|postgres)[\w+]*://\w*:hunter2@", typed)
        if has_password and typed.count("hunter2") == 1:
            assert "hunter2" not in f"{read} {read.parts()}"


def cron(data):
    try:
        read = read_cron(_text(data))
    except ValueError:
        return
    assert next(read.times_after(2e9, read.zone or UTC)) > 2e9


def search_text(data):
    typed = _text(data)
    with suppress(InvalidArgument):
        assert Search(typed).matches(fold(typed.encode(errors="backslashreplace").decode()))
    for field in ("state", "since"):
        with suppress(InvalidArgument):
            assert math.isfinite(JobFilter.typed(**{field: typed}).since or 0)


def name(data):
    typed = _text(data)
    assert lineage.with_generation(typed, lineage.generation(typed)) == typed
    assert unescaped(column := escaped(typed)) == typed, "as PostgreSQL keeps it"
    assert column.isascii()
    assert column.isprintable()


def position(data):
    """`data` is also taken as what a cursor has inside its base64."""
    with suppress(InvalidArgument):
        read = ScanPosition.parse(_text(data))
        assert ScanPosition.parse(str(read)) == read
    for typed in _text(data), cursors.PREFIX + base64.urlsafe_b64encode(data).decode():
        with suppress(InvalidArgument):
            cursor = cursors.parse(typed)
            assert cursors.parse(str(cursor)) == cursor
            cursors.reached(typed), cursor.mark("store")


def seeds():
    scan = str(ScanPosition(1.5e9, 7, 3))
    marks = {"store": cursors.Bookmark((5, "id"), scan, scan, 1), "queued": None}
    cursor = str(cursors.Cursor((9, "id"), marks, (6, "id")))
    packed = base64.urlsafe_b64decode(cursor.removeprefix(cursors.PREFIX) + "==")
    return {
        setting: [
            *(b"200/m", b"10 / 5 min", b"1h 30m", b"8 MiB", b"w1@%h", b"%n-%i@%d"),
            *(b"mail.*=mail, a=b", b'{"a.*": {"queue": "a", "priority": 1}}'),
            b'[{"name": "a", "priorities": 3}]',
        ],
        url: [
            b"redis+sentinel://:hunter2@a,b:1/main/0?x=1",
            b"amqp://u:hunter2@[::1]/v;amqp://b",
            b"postgresql://u:hunter2@a:1,[::1]:2/db?sslmode=require&host=/run&port=1",
        ],
        cron: [
            *[b"*/5 1-3,7 * jan mon#2", b"30 0 9 L * ?", b"@daily # note"] * 10,
            b"CRON_TZ=Asia/Tokyo 0 9 * * *",  # seldom, since suggesting a zone's name takes long
        ],
        search_text: ["Straße İ ﬁ 4711".encode(), b"failure,delayed", b"2030-01-01T10:00Z", b"2h"],
        name: [b"0" * 32 + b".12", "caf\\u00e9 \0 é 😀".encode()],
        position: [scan.encode(), cursor.encode(), packed],
    }
