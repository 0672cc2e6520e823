"""Reading the queues that a person has typed for `add_consumer` or `cancel_consumer`."""

from collections.abc import Mapping, Sequence

from aqworker.config import names, text
from aqworker.errors import read

_COMMANDS = ("add_consumer", "cancel_consumer")


def rejoin_queues(command: str, words: Sequence[str]) -> Sequence[str]:
    """A shell makes two words of `a, b`, and the second would be taken for an exchange."""
    joined: list[str] = []
    for word in words:
        follows_comma = bool(joined) and joined[-1].endswith(",") and not word.startswith("--")
        if command in _COMMANDS and (follows_comma or (joined and word.startswith(","))):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def split_queues(command: str, arguments: Mapping[str, object]) -> Mapping[str, object]:
    """Read `queue` as `-Q` is read. Any other command's arguments are returned as they are.

    Queues after the first travel apart, so that a worker applies them all or refuses them all.
    """
    if command not in _COMMANDS or "queue" not in arguments:
        return arguments
    first, *more = read("queue", _names, arguments["queue"])
    return {**arguments, "queue": first, **({"_more": more} if more else {})}


def _names(typed: object) -> tuple[str, ...]:
    if not (found := names.one_or_more(text.items(typed))):
        raise ValueError("must have at least one name")
    return found
