"""What the store keeps for a worker to do later. docs/formats.md describes it."""

import msgspec
from msgspec import Raw

from aqworker.formats.message import Versioned, decoder

VERSION = 1


class Recipient(msgspec.Struct, omit_defaults=True):
    """A job or a chain whose signals are in a journal that no run holds, and so none ends."""

    id: str
    token: str = ""
    is_chain: bool = False
    recorded_until: float = 0
    """If its record is gone before this time, then it has ended. Later, it may only be slow."""


class ChainSignal(msgspec.Struct):
    """A signal's entry, with the id and the terms of its post."""

    name: str
    id: str
    entry: Raw
    ttl: float
    max_entries: int
    max_bytes: int


class Reminder(Versioned, kw_only=True, omit_defaults=True):
    """With a `signal`: deliver it. Otherwise: delete the recipient's signals if it has ended."""

    recipient: Recipient
    signal: ChainSignal | None = None
    signalled: float | None = None
    """When the recipient last got a signal. None for the reminder that its listeners leave."""


decode_reminder = decoder(Reminder, VERSION, "a reminder")
