from dataclasses import dataclass

import pytest
from msgspec import Raw

from aqworker.formats.codec import encode_untyped
from aqworker.formats.message import Message, encode
from aqworker.formats.records import Failure
from aqworker.formats.redaction import redact


@dataclass
class Login:
    scopes: dict


def test_an_error_that_quotes_part_of_a_hidden_argument_is_hidden_whole():
    token = "secret-" + "0123456789" * 40
    body = encode(Message(1, id="a", task="t", args=Raw(encode([token])), hidden=True))
    with pytest.raises(ValueError, match="secret-") as raised:
        int(token)
    _, failure = redact(body, Failure.of(raised.value), hidden=True)
    assert (failure.type, failure.message, failure.traceback) == ("ValueError", "<hidden>", "")


@pytest.mark.parametrize(
    ("secret", "said"),
    [
        (b"hunter2\xff", repr(b"hunter2\xff")),
        (bytearray("hunter2\N{EURO SIGN}".encode()), "hunter2\N{EURO SIGN}"),
        ({"hunter2": 1}, "hunter2"),
        (Login({"hunter2": 1}), "hunter2"),
    ],
)
def test_bytes_and_the_keys_of_a_dict_are_scrubbed_but_not_the_names_of_fields(secret, said):
    args = encode_untyped("t", [secret], {}, 1000).args
    body = encode(Message(1, id="a", task="t", args=args, hidden=True))
    _, failure = redact(body, Failure("KeyError", f"bad scopes: {said}"), hidden=True)
    assert failure.message.startswith("bad scopes: ")
    assert "hunter2" not in failure.message
