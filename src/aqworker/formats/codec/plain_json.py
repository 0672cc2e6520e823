"""Building an annotated type from plain JSON, which a sender without the annotations wrote."""

import re
from typing import Any, get_args, get_origin

import msgspec

from aqworker.formats.codec import hints, models, registry
from aqworker.formats.codec.classes import Classes
from aqworker.formats.codec.problems import Unfit, VersionMismatch, type_name
from aqworker.formats.codec.scalars import SCALARS
from aqworker.formats.codec.unpacking import decode_with

_QUOTED_VALUE = re.compile(r"(?s)(Invalid (?:enum )?value) .*?( - at `\$[\w.\[\]]*`)?$")
# msgspec has no error codes. This is how it says that a member or a field is unknown or missing.
_OF_ANOTHER_VERSION = re.compile(r"Invalid (enum )?value|missing required field|unknown field")


def convert(value: object, hint: Any, name: str) -> object:
    """Raises VersionMismatch if another version of the type might take the value, or else Unfit."""
    options = get_args(hint) if get_origin(hint) in hints.UNIONS else ()
    problems: list[str] = []
    mismatches: list[str] = []
    # The options go one at a time first, because msgspec refuses many unions as a whole.
    for option in (*options, hint):
        try:
            return msgspec.convert(value, option, str_keys=True, dec_hook=_convert_custom)
        except msgspec.ValidationError as error:
            problem = _QUOTED_VALUE.sub(r"\1\2", str(error)).replace("`$", f"`{name}")
            of_model = isinstance(error.__cause__, models.ModelMismatch)
            (mismatches if of_model or _OF_ANOTHER_VERSION.search(problem) else problems).append(
                problem
            )
        except (TypeError, NameError, AttributeError, NotImplementedError):
            why = "".join(f", because {each}" for each in Classes([option]).unresolved[:1])
            problems.append(f"{type_name(type(value))} does not convert to it{why}")
    said = f"must be {hints.describe(hint)}"
    if mismatches:
        raise VersionMismatch(f"{said}: {mismatches[0]}")
    raise Unfit(f"{said}: {max(problems, key=len)}")


def _convert_custom(hint: Any, value: object) -> object:
    cls = hints.origin_of(hint)
    if isinstance(value, cls):
        return value
    if codec := registry.BY_CLASS.get(cls):
        try:
            return decode_with(codec, value)
        except Unfit as error:
            raise ValueError(f"it {error}") from None
    if models.is_pydantic(cls):
        return models.validate_with_pydantic(cls, value)
    is_scalar = any(issubclass(scalar, cls) for scalar in SCALARS)
    if isinstance(value, str) and is_scalar and not issubclass(cls, BaseException):
        try:
            return cls(value)
        except ValueError:  # its text quotes the value
            raise ValueError(f"the text is no valid {type_name(cls)}") from None
    raise NotImplementedError
