"""The `AQWORKER_*` variables, as shells, env files and orchestrators leave them."""

import os
import re
from typing import NamedTuple

from aqworker.config.text import unquoted
from aqworker.errors import ImproperlyConfigured

PREFIX = "AQWORKER_"

_OF_THE_CLI = ("app", "dashboard_token")
# Kubernetes sets these for any service whose name starts with "aqworker".
_SERVICE_LINK = re.compile(
    r"(\w+_)?("
    r"(service_host|service_port(_\w+)?|port_\d+_\w+)=.*"
    r"|port=(tcp|udp|sctp)://.*"  # a setting's port is a bare number
    r")"
)
_QUOTED_OR_COMMENT = re.compile(
    r"""
    ("[^"]*" | '[^']*' | ["'](?s:.*))
    | (?:(?<=\s) | ^(?=\#\s)) \# (?: [^\S\n].* | [^@\n]*$ )  # or it is in a URL's password
    """,
    re.VERBOSE | re.MULTILINE,
)
_PLACEHOLDER = re.compile(
    r"""
    \$\{[A-Za-z_]\w*(:?[-?][^}]*)?\} | \$\([A-Z_][A-Z\d_]*\) | \{\{\s*[.\w][^{}]*\}\}
    | (^|(?<=[:/,])) \$ ( [A-Z]+_[A-Z\d_]+\b | [A-Z]+(?=/|$) )  # a password may hold a $ too
    """,
    re.VERBOSE,
)


class Variable(NamedTuple):
    """A variable that is set. No error shows its text, which may hold a password."""

    name: str
    raw: str

    def __str__(self) -> str:
        return f"the variable {self.name}"

    @property
    def text(self) -> str:
        """Its value, without the quotes and the comment that an env file may have around it."""
        text = unquoted(self._uncommented)
        if _PLACEHOLDER.search(text):
            raise ImproperlyConfigured(
                f"{self} holds a placeholder such as ${{NAME}} that was not expanded. "
                "Write the value itself. If this is part of a URL's password, write $ as %24 "
                "and { as %7B"
            )
        return text

    @property
    def is_null(self) -> bool:
        """Whether it says `None` or `null`, with no quotes."""
        return self._uncommented.lower() in ("none", "null")

    @property
    def is_empty(self) -> bool:
        """Whether it holds nothing but spaces, quotes and a comment."""
        return not unquoted(self._uncommented)

    @property
    def _uncommented(self) -> str:
        if self.name.upper().endswith("_TOKEN"):  # to cut it short would leave a weak one
            return self.raw.strip()
        return _QUOTED_OR_COMMENT.sub(r"\1", self.raw).strip()


def variable(name: str) -> str | None:
    """Return the text of one variable, such as `APP`, or None if it is unset or empty."""
    found = _variables().get(name.lower())
    return None if found is None else found.text


def settings() -> dict[str, Variable]:
    """Return the variables that are meant as settings, by the setting's name."""
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    return {
        name: each
        for name, each in _variables().items()
        if name not in _OF_THE_CLI
        and not (in_pod and _SERVICE_LINK.fullmatch(f"{name}={each.raw}"))
    }


def _variables() -> dict[str, Variable]:
    """Names count in any letter case. Of two spellings, the one in capitals wins."""
    ours = sorted((name for name in os.environ if name.upper().startswith(PREFIX)), reverse=True)
    found = (Variable(name, os.environ[name]) for name in ours)
    return {each.name[len(PREFIX) :].lower(): each for each in found if not each.is_empty}
