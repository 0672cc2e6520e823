"""Telling whether an attribute holds a credential, which is kept out of messages if it can be."""

import functools
import os
import re
from collections.abc import Iterator, Mapping

_NAME = re.compile(
    r"""
    passw(or)?d | passphrase | secret | credential | token(?!i[sz])
    | (api|access|private|signing|encryption)[_-]?key
    | (?<![a-z]) (o?auth|authori[sz]ation|authentication|cookies?|dsn|jwt|pass|pwd?) (?![a-z])
    """,
    re.VERBOSE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^\s/:@]*:[^\s/@]+@")
# A value such as "1" or "true" says nothing by being inside a text.
_SHORTEST_WHOLE = 4
_SHORTEST_PART = 8


class Credentials:
    """Judges the attributes of one value, and reads the environment at most once to do so."""

    def found_in(self, value: object) -> bool:
        """Tell whether standard data has a credential's name as a key, or a credential's text."""
        if isinstance(value, bytes | bytearray):
            value = os.fsdecode(bytes(value))
        if isinstance(value, str):
            return bool(_URL_WITH_PASSWORD.search(value)) or any(
                secret in value if len(secret) >= _SHORTEST_PART else secret == value
                for secret in self._in_environment
            )
        if isinstance(value, Mapping):
            return any(map(self.found_in, value.items()))
        if not isinstance(value, list | tuple | set | frozenset):
            return False
        is_named = isinstance(value, tuple) and len(value) == 2 and _is_credential_name(value[0])
        return is_named or any(map(self.found_in, value))

    @functools.cached_property
    def _in_environment(self) -> list[str]:
        return [value for value in _secret_variables() if len(value) >= _SHORTEST_WHOLE]


def _secret_variables() -> Iterator[str]:
    """STRIPE_KEY is a credential, though an attribute named cache_key is not. PWD is a folder."""
    for name in os.environ:
        if name.endswith("_KEY") or (name != "PWD" and _is_credential_name(name)):
            yield os.environ.get(name, "").strip()


def _is_credential_name(name: object) -> bool:
    return isinstance(name, str) and _has_credential_word(name[:100])


@functools.lru_cache(maxsize=4096)
def _has_credential_word(name: str) -> bool:
    return bool(_NAME.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))
