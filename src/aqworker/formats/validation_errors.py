"""Taking pydantic's ValidationError apart and making it again, which only pydantic itself can."""

import contextlib
import sys
from typing import Any

CLASS = "pydantic_core._pydantic_core:ValidationError"


def parts(error: Any) -> tuple[str, list[dict[str, Any]]]:
    """Return an error's title and problems. Input that the model hides from errors is left out."""
    problems = error.errors(include_url=False, include_input="input_value=" in str(error))
    for problem in problems:
        if "error" in problem.get("ctx", ()):  # the exception that a validator raised
            problem["ctx"]["error"] = str(problem["ctx"]["error"])
    return error.title, problems


def made(title: str, problems: list[dict[str, Any]]) -> Exception:
    """The reverse of `parts`. Raises KeyError if this process has not imported pydantic."""
    core = sys.modules["pydantic_core"]
    make = core.ValidationError.from_exception_data

    def line(problem: dict[str, Any]) -> dict[str, Any]:
        known = {"input": None, **problem}
        with contextlib.suppress(Exception):
            if make(title, [known]).errors()[0]["msg"] == problem["msg"]:
                return known
        return known | {"type": core.PydanticCustomError(problem["type"], problem["msg"])}

    error: Exception = make(title, [*map(line, problems)], hide_input="input" not in problems[0])
    return error
