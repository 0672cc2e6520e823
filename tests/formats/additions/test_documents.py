"""The JSON formats and fields that came after release 0.1. Never change their samples."""

import json
from collections import defaultdict, deque
from dataclasses import InitVar, dataclass
from decimal import Decimal

import msgspec
import pydantic
import pytest
from msgspec import Raw

from aqworker import TaskFailed, register_codec
from aqworker.client import backfill, letter_notes
from aqworker.control import wire
from aqworker.formats import (
    journal,
    message,
    outline,
    records,
    reminders,
    revocations,
    schedules,
    streams,
)
from aqworker.formats.codec import TaskCodec
from aqworker.formats.letters import decode_letter
from aqworker.formats.step_errors import rebuild_error
from aqworker.integrations.celery.jobs import request_of
from aqworker.workflows import steps
from tests.formats import test_version_1
from tests.formats.additions.shop import SAMPLES

DECODERS = {
    "message": message.decode,
    "record": records.decode_record,
    "fork page": steps.decode_page,
    "outline": outline.decode_outline,
    "journal entry": journal.decode_entry,
    "stream item": streams.decode_item,
    "stream checkpoint": streams.decode_checkpoint,
    "reminder": reminders.decode_reminder,
    "saved schedule": schedules.decode_terms,
    "letter note": letter_notes._decode,
    "backfill progress": backfill._decode,
    "control request": wire.decode_request,
    "control reply": wire.decode_reply,
}
DOCUMENTS = json.loads((SAMPLES / "documents.json").read_text())


def read(format):
    return [DECODERS[format](message.encode(each)) for each in DOCUMENTS[format]]


@pytest.mark.parametrize("format", DOCUMENTS)
def test_every_field_of_a_sample_is_read(format):
    assert json.loads(message.encode(read(format))) == DOCUMENTS[format]


@pytest.mark.parametrize("format", DOCUMENTS)
def test_a_later_version_is_not_taken_for_this_one(format):
    with pytest.raises(message.Undecodable, match="format version 2"):
        DECODERS[format](message.encode(DOCUMENTS[format][0] | {"v": 2}))


def set_in(value):
    """Yield each struct's class in a value, with each of its fields that has no default value."""
    if isinstance(value, msgspec.Struct):
        for field in msgspec.structs.fields(value):
            default = field.default_factory() if callable(field.default_factory) else field.default
            if (held := getattr(value, field.name)) != default:
                yield type(value), field.name
                yield from set_in(held)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from set_in(item)


def test_every_field_of_every_format_has_a_sample():
    first = test_version_1
    samples = [decode(first.sample(name)) for name, decode in first.DECODERS.items()]
    samples += map(read, DOCUMENTS)
    for letter in (first.sample("letter.txt"), (SAMPLES / "deflated_letter.bin").read_bytes()):
        samples.append(decode_letter(letter)[0])
    sampled = set(set_in(samples))
    formats = set(message.Versioned.__subclasses__()) - {revocations._Expiries}  # in state.json
    kinds = formats | {kind for kind, _ in sampled}
    assert {(kind, name) for kind in kinds for name in kind.__struct_fields__} == sampled
    assert {entry.kind for entry in read("journal entry")} == set(journal.Kind)


def test_a_compressed_dead_letter_is_read():
    header, body = decode_letter((SAMPLES / "deflated_letter.bin").read_bytes())
    assert (header.id, header.failure.class_path) == ("order-7", "builtins:ValueError")
    assert json.loads(body)["args"] == ["x" * 500]


def test_a_steps_error_is_made_again():
    (entry,) = [each for each in read("journal entry") if each.kind is journal.Kind.RAISED]
    error = rebuild_error(entry.value)
    missing, invalid = error.exceptions
    assert (error.message, error.tries, repr(missing)) == ("several", 3, "KeyError('sku')")
    assert isinstance(invalid, pydantic.ValidationError)
    assert invalid.errors()[0]["loc"] == ("n",)
    assert repr(error.__cause__) == "FileNotFoundError(2, 'gone')"


def test_a_job_from_celery_still_leads_to_its_sender():
    request = request_of(read("message")[1])
    assert (request.id, request.retries, request.reply_to) == ("order-7", 2, "caller-1")


def test_an_outlines_ids_follow_from_its_seed():
    (stored,) = read("outline")
    numbers = [number for _, number in stored.shape.parts[1].members()]
    assert numbers == [3, 4, 5]
    assert outline.numbered_id(stored.seed, 3) == "092774b4711fc1bafae690827f63177e"


@dataclass
class Basket:
    items: list[str]
    currency: InitVar[str]

    def __post_init__(self, currency):
        self.label = f"{len(self.items)} in {currency}"


class Money:
    def __init__(self, amount):
        self.amount = amount


register_codec(Money, encode=lambda money: money.amount, decode=Money, name="sample-money")


def takes_values(basket: Basket, colour: str, money: Money, error: TaskFailed, *standard): ...


def test_the_newer_kinds_of_value_are_read():
    stored = Raw((SAMPLES / "values.json").read_bytes().strip())
    decoded = TaskCodec("task", takes_values).decode_arguments(stored, message.NO_KWARGS)
    basket, colour, money, error, *standard = decoded[0]
    assert (basket.items, basket.label) == (["pen"], "1 in EUR")
    assert colour == "red"  # it was sent as a member of an enum that the reader lacks
    assert money.amount == Decimal("9.90")
    assert (error.job_id, error.type, error.message) == ("order-7", "ValueError", "declined")
    expected = [range(1, 9, 2), deque([1, 2], maxlen=3), defaultdict(list, a=[1])]
    assert repr(standard) == repr(expected)
