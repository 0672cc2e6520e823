"""What must hold for any bytes at all. Each check may raise only where the product is at fault."""

import contextlib
import json
import math
import re
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path

from msgspec import Raw

from aqworker import ImproperlyConfigured, InvalidArgument, State
from aqworker.client.event_publisher import introduce
from aqworker.config import units
from aqworker.config.urls import parse_url
from aqworker.control import shapes, wire
from aqworker.dead_letters.letter import read_letter
from aqworker.formats import event_batch, message, previews, records
from aqworker.formats.codec import TaskCodec, read_plain
from aqworker.worker.node import expand_path, node_name
from aqworker.workflows import steps

SAMPLES = Path(__file__).parents[1] / "formats" / "v1"


@dataclass
class Item:
    price: Decimal
    tags: set[str]


def _task(item: Item, when: datetime | None = None, *rest, **more): ...


_CODEC = TaskCodec("task", _task)


def envelope(data):
    with contextlib.suppress(message.Undecodable):
        read = message.decode(data)
        assert message.encode(message.decode(message.encode(read))) == message.encode(read)
        message.encode(introduce(read, "queue"))
        shapes.describe_request(read, "queue", "node")
        for hop in read.next or ():
            if isinstance(hop, message.Step):
                steps.begin(hop, Raw(b"1"), [], None)
        with contextlib.suppress(InvalidArgument):
            _CODEC.decode_arguments(read.args, read.kwargs)


def value(data):
    with contextlib.suppress(InvalidArgument):
        read_plain(Raw(data))
    with contextlib.suppress(InvalidArgument):
        _CODEC.decode_arguments(Raw(b"[%b]" % data), message.NO_KWARGS)
    repr(previews.value(Raw(data)))


def stored(data):
    for decode in (records.decode_record, steps.decode_gathering):
        with contextlib.suppress(message.Undecodable):
            decode(data)
    read_letter("queue", data).arguments()


def control(data):
    with contextlib.suppress(message.Undecodable):
        wire.decode_request(data).addresses("w1@host")
    with contextlib.suppress(message.Undecodable):
        wire.decode_reply(data)
    with contextlib.suppress(message.Undecodable):
        state = State()
        for event in event_batch.decode_batch(data).events:
            state.event(event)
        message.encode([task.as_dict() for task in state.tasks.values()])
        state.alive_workers()


def text(data):
    typed = data.decode(errors="surrogateescape")
    for reader in (units.rate, units.seconds, units.size, units.count, units.kibibytes, units.port):
        with contextlib.suppress(ValueError):
            assert 0 <= reader(typed) < math.inf
    with contextlib.suppress(ImproperlyConfigured):
        node = node_name(typed)
        assert all(node.rpartition("@"))
        assert node_name(node.replace("%", "%%")) == node.strip()
        assert expand_path("logs/%p.log", node).parent == Path("logs")
    with contextlib.suppress(ValueError):
        url = parse_url(typed)
        if typed.count("hunter2") == 1 and re.match(r"(redis|amqp)[\w+]*://\w*:hunter2@", typed):
            assert "hunter2" not in f"{url} {url.parts()}"


def seeds():
    """Return each check with inputs that are valid, to start from."""

    def files(*names):
        return [(SAMPLES / name).read_bytes() for name in names]

    item = bytes(_CODEC.encode_arguments([Item(Decimal(1), {"a"})], {}, 1000).args)[1:-1]
    urls = [b"redis+sentinel://:hunter2@a,b:1/main/0?x=1", b"amqp://u:hunter2@[::1]/v;amqp://b"]
    return {
        envelope: files("message.json", "workflow.json"),
        value: [*files("values.json"), item, b'{"price":"1.5","tags":["a"]}'],
        stored: files("success.json", "failure.json", "fan_in.json", "letter.txt"),
        control: files("request.json", "reply.json", "events.json"),
        text: [b"200/m", b"10 / 5 min", b"1h 30m", b"8 MiB", b"w1@%h", b"%n-%i@%d", *urls],
    }


_ODD = [
    None,
    True,
    -1,
    0,
    2**63,
    10**30,
    1e308,
    -1e308,
    "",
    "\0",
    "\ud800",
    "x" * 300,
    [],
    {},
    [[]],
    {"$": "int"},
]
_WORDS = [
    b"\xff",
    b"%",
    b"@",
    b"/",
    b"nan",
    b"1e999",
    b"-",
    b"[",
    b"]",
    b",",
    b":",
    b"9" * 30,
    b"[" * 2000,
    b"\n",
    b"0",
]


def mutate(data, rng):
    """Change a few bytes, or one value inside the JSON, which gets further past the parser."""
    if rng.random() < 0.6:
        with contextlib.suppress(ValueError, RecursionError):
            head, newline, rest = data.partition(b"\n")
            return json.dumps(_mutate_tree(json.loads(head), rng)).encode() + newline + rest
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        piece = rng.choice([*_WORDS, rng.randbytes(1), b"", data[rng.randint(0, len(data)) :][:8]])
        data = data[:start] + piece + data[start + rng.choice([0, 1, 4]) :]
    return data


def _mutate_tree(node, rng):
    if not isinstance(node, dict | list) or not node or rng.random() < 0.1:
        return rng.choice(_ODD)
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    node[key] = _mutate_tree(node[key], rng)
    return node


def fuzz(check, corpus, rng, rounds):
    for _ in range(rounds):
        data = mutate(rng.choice(corpus), rng)
        if rng.random() < 0.3:
            data = mutate(data, rng)
        try:
            check(data)
        except Exception as error:
            error.add_note(f"{check.__name__}({data[:1500]!r})")
            raise
