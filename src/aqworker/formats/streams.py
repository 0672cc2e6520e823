"""The items of a job's stream, and its checkpoints. docs/formats.md describes them."""

from msgspec import Raw, Struct

from aqworker.formats.message import Versioned, decoder

VERSION = 1


class Item(Versioned, kw_only=True, omit_defaults=True, gc=False):
    """One value that a task has emitted. `scope` and `inside` say from where in its code."""

    scope: str = ""
    inside: bool = False
    index: int = 0
    """Its place in its scope's output."""
    restart: bool = False
    """Whether the scope's earlier items are void. The index is then 0."""
    value: Raw


class Output(Struct, array_like=True, gc=False):
    """What one scope has in the stream, since its last restart."""

    scope: str
    inside: bool
    first: int = 0
    """The position of the first item in the stream."""
    count: int = 0
    settled: int = 0
    """How many of the items came before a suspension. A replay skips these unseen."""


class Checkpoint(Versioned, gc=False):
    """The value of an EMITTED entry."""

    length: int
    """How many items this checkpoint and the earlier ones account for."""
    outputs: list[Output]
    """Only those that have changed since the checkpoint before."""


decode_item = decoder(Item, VERSION, "an item of a stream")
decode_checkpoint = decoder(Checkpoint, VERSION, "a checkpoint of a stream")
