"""Making inputs: samples of a type, and damaged copies of any bytes."""

import contextlib
import json
import random

from msgspec import inspect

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
    "9999-12-31T23:59:59-23:59",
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


_NUMBERS = [0, 1, 1, 2, 3, 2_000_000_000]
_TEXTS = ["a", "b", "default", "shop.bill", "0" * 32, f"{'0' * 32}.1", "builtins:OSError"]
_VALUES = [None, 1, "a", [], {}, [1, "a"], {"a": 1}, {"$": "bytes", "v": "aGk="}]


def samples(kind, count=100, **fields):
    """Return JSON that fits a type, so that no field of a format can be left out of the fuzzing.

    `fields` has, for the fields of any struct with those names, the values to choose from.
    """
    rng, fields = random.Random(0), {"v": [1], "args": [[], [1, "a"]], "kwargs": [{}], **fields}

    def of(kind, depth):
        several = range(rng.randint(0, 2) if depth < 5 else 0)
        match kind:
            case inspect.StructType():
                return of_struct(kind, depth + 1)
            case inspect.UnionType():
                return of(rng.choice(kind.types), depth)
            case inspect.Metadata():
                return of(kind.type, depth)
            case inspect.TupleType():
                return [of(each, depth) for each in kind.item_types]
            case inspect.NamedTupleType():
                return [of(each.type, depth) for each in kind.fields]
            case inspect.CollectionType():
                return [of(kind.item_type, depth) for _ in several]
            case inspect.DictType():
                return {str(of(kind.key_type, 0)): of(kind.value_type, depth) for _ in several}
            case inspect.EnumType():
                return rng.choice(list(kind.cls)).value
            case inspect.LiteralType():
                return rng.choice(kind.values)
            case inspect.IntType() | inspect.FloatType():
                return rng.choice(_NUMBERS)
            case inspect.BoolType():
                return rng.random() < 0.5
            case inspect.StrType():
                return rng.choice(_TEXTS)
            case inspect.NoneType():
                return None
        return rng.choice(_VALUES)

    def of_struct(kind, depth):
        made = {kind.tag_field: kind.tag} if kind.tag_field else {}
        for field in kind.fields:
            if field.required or kind.array_like or rng.random() < 0.6 / depth:
                given = fields.get(field.name)
                made[field.encode_name] = rng.choice(given) if given else of(field.type, depth)
        return list(made.values()) if kind.array_like else made

    shape = inspect.type_info(kind)
    return [json.dumps(of(shape, 0)).encode() for _ in range(count)]
