"""An exception's copy reads like the original, and holds none of its local variables."""

import json
import pickle
import re
import traceback
from dataclasses import dataclass

import pytest

from aqworker.formats.error_copies import copy_error


@dataclass(frozen=True)
class Frozen(Exception):
    code: int

    def __str__(self):
        return f"code {self.code}"


def local_error():
    class Local(ValueError):
        pass

    return Local("here")


def raised(error, cause=None):
    password = "hunter2"  # noqa: F841
    try:
        raise error from cause
    except BaseException as caught:
        return caught


def noted():
    error = KeyError("key")
    error.add_note("a note")
    return error


def circular():
    first, second = ValueError("first"), TypeError("second")
    second.__cause__ = first
    return raised(first, second)


def shown(error):
    """The traceback, without the marks under a part of a line."""
    return re.sub(r"(?m)^[ |]*[~^]+\n", "", "".join(traceback.format_exception(error)))


@pytest.mark.parametrize(
    "error",
    [
        raised(noted(), raised(SystemExit(3))),
        raised(FileNotFoundError(2, "No such file", "a.txt")),
        raised(json.JSONDecodeError("bad", "{", 1)),
        raised(UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad")),
        raised(Frozen(7)),
        raised(local_error()),
        raised(ExceptionGroup("two", [raised(OSError()), ExceptionGroup("one", [noted()])])),
        circular(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_copy_shows_the_same_traceback_in_another_process(error):
    copy = pickle.loads(pickle.dumps(copy_error(error))).rebuild()
    assert shown(copy) == shown(error)
    assert isinstance(copy, type(error)) or "<locals>" in type(error).__qualname__
    assert not any(frame.f_locals for frame, _ in traceback.walk_tb(copy.__traceback__))


def test_every_text_is_scrubbed():
    member = raised(ValueError("a secret", 1))
    member.add_note("the secret")
    error = raised(ExceptionGroup("secret", [member]), KeyError("secret"))
    copy = copy_error(error, lambda text: text.replace("secret", "***"))
    assert "secret" not in f"{copy.args} {copy.cause.args} {copy.members[0].args}"
    assert shown(copy.rebuild()) == shown(error).replace("secret", "***")
