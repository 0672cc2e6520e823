"""How events travel. docs/events.md lists their fields."""

from typing import Any

from aqworker.formats.message import Versioned, decoder

VERSION = 1
TOPIC = "events"
MONITORS = "monitors"
"""Workers keep task events on while any subscriber is on this topic's roster."""

Event = dict[str, Any]
"""An event as a dict. Its `type` says which other fields it has."""


class EventBatch(Versioned):
    events: list[Event]


decode_batch = decoder(EventBatch, VERSION, "a batch of events")
