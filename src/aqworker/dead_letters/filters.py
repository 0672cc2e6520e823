"""Choosing dead letters. A filter sees only what operators may see, so a hit reveals no secret."""

from dataclasses import dataclass
from typing import NamedTuple, Self, TypedDict

from aqworker.dead_letters.groups import group_id, shape_of
from aqworker.dead_letters.letter import DeadLetter, message_of
from aqworker.errors import InvalidArgument
from aqworker.formats.message import Message, Undecodable
from aqworker.formats.records import Failure, safe_errors
from aqworker.formats.search import Search, fold, text_of_message


class LetterFilters(TypedDict, total=False):
    """The keywords that choose dead letters. A letter must pass all that are given."""

    task: str | None
    """The task's whole name."""
    error: str | None
    """Words that must all be in the last error's type or message, in any letter case."""
    search: str | None
    """Words that must all be in the letter's key, id, task, arguments or errors."""
    group: str | None
    """The `id` of a `LetterGroup`."""


class Examined(NamedTuple):
    letter: DeadLetter
    message: Message | None
    error: Failure
    """With no traceback, and nothing that it quotes of a secret."""

    @classmethod
    def of(cls, letter: DeadLetter) -> Self:
        try:
            failed = message_of(letter)
        except Undecodable:
            return cls(letter, None, letter.redacted().failure)
        error, _ = safe_errors(failed, Failure(letter.failure.type, letter.failure.message))
        assert error is not None
        return cls(letter, failed, error)

    def searchable_text(self) -> str:
        letter = self.letter
        if self.message is None:
            return fold(f"{letter.key}\n{letter.id}\n{letter.task or ''}\n{self.error}")
        return f"{letter.key}\n{text_of_message(self.message, letter.failure)}"


@dataclass(frozen=True)
class Filter:
    """It is false if it lets every letter through."""

    task: str
    group: str
    error: Search
    search: Search

    @classmethod
    def of(cls, given: LetterFilters) -> Self:
        """Raises InvalidArgument. A filter that was ignored would choose too much to discard."""
        for name, value in given.items():
            if name not in LetterFilters.__annotations__:
                known = ", ".join(LetterFilters.__annotations__)
                raise InvalidArgument(f"{name!r} is not a filter. Use one of {known}")
            if not isinstance(value, str | None):
                raise InvalidArgument(f"{name} must be text, not {type(value).__name__}")
            if value is not None and not value.strip():
                raise InvalidArgument(f"{name} is empty. Leave it out to choose every letter")
        task, group = (given.get("task") or "").strip(), (given.get("group") or "").strip().lower()
        return cls(task, group, Search(given.get("error")), Search(given.get("search")))

    def __bool__(self) -> bool:
        return bool(self.task or self.group or self.error or self.search)

    def admit(self, letter: DeadLetter) -> Examined | None:
        """Return what was learned of the letter if it passes."""
        if self.task and letter.task != self.task:
            return None
        seen = Examined.of(letter)
        if self.group and self.group != group_id(shape_of(letter.task, seen.error)):
            return None
        if self.error and not self.error.matches(fold(str(seen.error))):
            return None
        if self.search and not self.search.matches(seen.searchable_text()):
            return None
        return seen
