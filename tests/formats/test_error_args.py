import json
import types

import pydantic

from aqworker.formats.error_args import MAX_BYTES, encode_args


class Quiet(Exception):
    def __str__(self):
        return "it failed"


def test_arguments_are_bounded_in_number_size_and_depth():
    deep = []
    deep.append(deep)
    encoded = encode_args(ValueError("é" * 10**6, deep, list(range(10**5)), *range(1000)))
    text, cycle, numbers, *rest = json.loads(encoded)
    assert len(encoded.encode()) < 2 * MAX_BYTES
    assert (text[:2], cycle, numbers[:5], rest) == ("éé", "[[...]]", "[0, 1", list(range(17)))


def test_credentials_that_the_text_does_not_show_are_left_out():
    session = types.SimpleNamespace(api_key="k-123456")
    error = Quiet(404, {"token": "t"}, "redis://me:pw@host", session, pydantic.SecretStr("pw"))
    assert json.loads(encode_args(error)) == [404, *["<hidden>"] * 4]
    form = {"password": ["is too short"]}
    assert json.loads(encode_args(ValueError(form))) == [form]


def test_an_argument_that_cannot_even_be_shown_loses_the_arguments_and_raises_nothing():
    class Broken:
        def __repr__(self):
            raise RuntimeError

    assert encode_args(Quiet(Broken())) == ""
