from msgspec import Raw

from aqworker.formats.codec import encode_untyped
from aqworker.formats.message import Message, encode
from aqworker.formats.records import Failure, JobState, record_of
from aqworker.formats.redaction import redacted
from aqworker.formats.search import Search, text_of_message, text_of_record


def test_a_secret_among_open_arguments_is_masked_in_the_record_and_in_its_error():
    key = {"$": "object", "secret": True, "v": "hunter2"}
    message = Message(v=1, id="a", task="t", args=Raw(encode(["ann", key])))
    record = record_of(message, JobState.FAILURE, failure=Failure("E", "hunter2 is not ann's"))
    assert bytes(record.args) == b'["ann","<hidden>"]'
    assert redacted(record).failure.message == "<hidden> is not ann's"
    assert text_of_record(record) == text_of_message(message, record.failure)
    assert "hunter2" not in text_of_record(record)


def test_text_is_found_however_another_program_has_escaped_it():
    message = Message(
        v=1, id="a", task="t", args=Raw(rb'["M\u00dcLLER \ud83d\ude00 a\/b \\u0041"]')
    )
    assert Search(" mu\u0308ller \U0001f600 A/B \\u0041").matches(text_of_message(message))
    assert not Search("müller").matches(text_of_message(message, hidden=True))


def test_bytes_and_long_integers_are_found_as_people_write_them():
    call = encode_untyped("t", [b'{"order": 4711}\xff', {"iccid": 10**20 + 7}], {}, 1000)
    text = text_of_message(Message(v=1, id="a", task="t", args=call.args))
    assert Search("order 4711 100000000000000000007").matches(text)
