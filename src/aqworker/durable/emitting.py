"""Adding to a job's stream, without repeating what its earlier runs have emitted.

Code that runs again emits again, so each scope's items are matched with its earlier ones by index.
Those that came before a suspension are skipped whatever they hold, and the others if they are
equal. At the first that differs, the scope's output begins anew, and is marked as a restart.

A replay may emit fewer items than the first run did, as a progress loop will. Once the wait that
suspended the job is over, those that it has left out are passed over, so that no new item is lost.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from msgspec import Raw

from aqworker.drivers.journals import Ownership
from aqworker.durable.history import StepHistory
from aqworker.durable.journal import Journal
from aqworker.durable.scopes import Scope
from aqworker.errors import PermanentRefusal
from aqworker.formats import journal as entries
from aqworker.formats.codec import encode_value
from aqworker.formats.journal import JournalEntry, Kind
from aqworker.formats.message import Undecodable, encode
from aqworker.formats.streams import (
    VERSION,
    Checkpoint,
    Item,
    Output,
    decode_checkpoint,
    decode_item,
)
from aqworker.runtime.batching import MAX_BYTES, MAX_ITEMS

T = TypeVar("T")

ITEM_OVERHEAD = 64
"""About what a store needs for an item, beyond its bytes."""


@dataclass(slots=True)
class _Track:
    """One scope's output in the store, and how far this run has come along it."""

    stored: Output
    emitted: int = 0
    to_match: int = 0
    """How many items it had when this run began, or 0 once it has restarted."""
    hashes: dict[int, int] = field(default_factory=dict)
    """Of those items' values, by index, as far as they have been read."""
    skipped: list[Raw] = field(default_factory=list)
    """What a restart would have to begin with."""

    @property
    def may_restart(self) -> bool:
        return max(self.emitted, self.stored.settled) < self.to_match


class _Checkpointed(NamedTuple):
    """The stream as it was when the job was last suspended."""

    outputs: dict[Scope, Output]
    settled: int
    length: int
    at: int
    """The position in the journal."""


class _Unstored(NamedTuple):
    item: Item
    body: bytes


class Emitter:
    """Calls keep their order. If one is cancelled, its item may still go with the next write."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._tracks: dict[Scope, _Track] = {}
        self._changed: dict[Scope, _Track] = {}
        """Since the last checkpoint."""
        self._earlier = _Checkpointed({}, 0, 0, 0)
        self._is_loaded = self._has_woken = False
        self._repeated = 0
        """How many of the items from before the last suspension this run has emitted again."""
        self._read_from = 0
        """The items of earlier runs have been read from this position on."""
        self._length = self._accepted = self._size = 0
        """The items that are stored; those and the unstored ones; and the bytes of both."""
        self._unstored: deque[_Unstored] = deque()
        self._in_flight: list[_Unstored] = []
        self._matching, self._writing = asyncio.Lock(), asyncio.Lock()
        journal.on_open = self._read_checkpoints

    async def emit(self, item: object, scope: Scope) -> None:
        """Return once the stream has the item, from this run or an earlier one."""
        journal = self._journal
        limit, hidden = journal.settings.max_message_size, journal.message.hidden
        value = encode_value("emit: the item", item, limit, hidden)
        async with self._matching:
            await self._load()
            await self._match(self._track(scope), value)
        await self._flush()

    async def end_step(self, name: str) -> None:
        """A step has returned. If its output stops short of its earlier one, that differs too."""
        if not self._journal.head.items:
            return
        async with self._matching:
            await self._load()
            track = self._tracks.get(Scope(name, inside=True))
            if track is None or not track.may_restart:
                return
            self._restart(track)
        await self._flush()

    def is_behind(self, position: float) -> bool:
        """Whether the run has yet to repeat items from before a position of the journal."""
        earlier = self._earlier
        return not self._has_woken and self._repeated < earlier.settled and earlier.at < position

    def on_wait_over(self, wait: StepHistory) -> None:
        if wait.began is not None and wait.end is not None:
            self._has_woken |= wait.began < self._earlier.at < wait.end.position

    def checkpoint(self) -> JournalEntry | None:
        """Return what the job's next run must know, if this one has emitted anything new."""
        changed, self._changed = self._changed.values(), {}
        if not changed:
            return None
        outputs = [track.stored for track in changed]
        for track, output in zip(changed, outputs, strict=True):
            if not output.inside:  # a step that runs again has not finished, and may yet differ
                output.settled = max(output.settled, min(track.emitted, output.count))
        value = Raw(encode(Checkpoint(VERSION, self._length, outputs)))
        return JournalEntry(v=entries.VERSION, kind=Kind.EMITTED, value=value)

    def _read_checkpoints(self) -> None:
        outputs: dict[Scope, Output] = {}
        at = length = 0
        for placed in self._journal.history.checkpoints:
            checkpoint = self._decode(decode_checkpoint, bytes(placed.entry.value))
            outputs |= {_scope_of(each): each for each in checkpoint.outputs}
            at, length = placed.position, checkpoint.length
        settled = sum(each.settled for each in outputs.values())
        self._earlier = _Checkpointed(outputs, settled, length, at)

    async def _load(self) -> None:
        """Learn of the earlier runs. Only one that ended without a checkpoint has items to read."""
        if self._is_loaded:
            return
        await self._journal.open()  # here, where no later emit can overtake one that waits for it
        head, covered = self._journal.head, self._earlier.length
        self._tracks = {scope: _Track(copy(each)) for scope, each in self._earlier.outputs.items()}
        self._changed = {}
        await self._read(covered, head.items, self._note_earlier)
        for track in self._tracks.values():
            track.to_match = track.stored.count
        self._read_from, self._length, self._accepted = covered, head.items, head.items
        self._size = head.item_bytes + head.items * ITEM_OVERHEAD
        self._is_loaded = True

    async def _match(self, track: _Track, value: Raw) -> None:
        if self._has_woken:
            track.emitted = max(track.emitted, track.stored.settled)
        index, stored = track.emitted, track.stored
        must_compare = stored.settled <= index < track.to_match
        if must_compare and index not in track.hashes:
            await self._read(stored.first, self._read_from, self._note_hash)
            self._read_from = min(stored.first, self._read_from)
        track.emitted += 1
        self._repeated += index < stored.settled
        if index >= track.to_match:
            self._add(track, index, value)
        elif stored.settled < track.to_match:
            track.skipped.append(value)
            if must_compare and track.hashes.pop(index, None) != hash(bytes(value)):
                self._restart(track)
        if track.emitted > stored.settled:
            self._changed[_scope_of(stored)] = track
        if not track.may_restart:
            track.skipped.clear()

    def _restart(self, track: _Track) -> None:
        track.to_match, track.hashes, track.emitted = 0, {}, len(track.skipped)
        for index, value in enumerate(track.skipped):
            self._add(track, index, value, restart=index == 0)

    def _add(self, track: _Track, index: int, value: Raw, restart: bool = False) -> None:
        scope, inside = _scope_of(track.stored)
        item = Item(
            v=VERSION, scope=scope, inside=inside, index=index, restart=restart, value=value
        )
        body = encode(item)
        self._size += len(body) + ITEM_OVERHEAD
        if self._size > (limit := self._journal.settings.stream_max_bytes):
            self._journal.fail(
                f"{_describe(item)} would take the job's stream to {self._size:,} bytes, and the "
                f"limit is {limit:,} (the stream_max_bytes setting). Emit fewer or smaller items"
            )
        self._unstored.append(_Unstored(item, body))
        self._accepted += 1

    async def _flush(self) -> None:
        goal = self._accepted
        async with self._writing:
            while self._length < goal:
                await self._write_batch()

    async def _write_batch(self) -> None:
        """A batch whose request was cancelled is sent again as it was, so it counts as a repeat."""
        journal, start = self._journal, self._length
        batch = self._in_flight = self._in_flight or self._take_batch()
        bodies = [each.body for each in batch]
        try:
            ownership = await journal.request(
                lambda store: store.emit(journal.key, journal.holder, start, bodies)
            )
        except PermanentRefusal as refusal:
            largest = max(batch, key=lambda each: len(each.body))
            journal.fail(f"{_describe(largest.item)} cannot be stored: {refusal}")
        journal.require(ownership)
        for position, each in enumerate(batch, start):
            self._note_stored(each.item, position)
        self._length, self._in_flight = start + len(batch), []

    def _take_batch(self) -> list[_Unstored]:
        batch: list[_Unstored] = []
        size = 0
        while self._unstored and len(batch) < MAX_ITEMS and size < MAX_BYTES:
            batch.append(self._unstored.popleft())
            size += len(batch[-1].body)
        return batch

    async def _read(self, start: int, end: int, note: Callable[[Item, int], None]) -> None:
        journal, position = self._journal, start
        while position < end:
            page = await journal.request(lambda store: store.items(journal.key, position))  # noqa: B023
            if not page:
                journal.require(Ownership.SUPERSEDED)  # another run has finished the job
            for body in itertools.islice(page, end - position):
                note(self._decode(decode_item, body), position)
                position += 1

    def _note_earlier(self, item: Item, position: int) -> None:
        self._note_stored(item, position)
        self._note_hash(item, position)

    def _note_stored(self, item: Item, position: int) -> None:
        scope = _scope_of(item)
        track = self._changed[scope] = self._track(scope)
        if item.index == 0:
            track.stored = Output(*scope, first=position)
        track.stored.count = item.index + 1

    def _note_hash(self, item: Item, position: int) -> None:
        track = self._track(_scope_of(item))
        if position >= track.stored.first:
            track.hashes[item.index] = hash(bytes(item.value))

    def _track(self, scope: Scope) -> _Track:
        if scope not in self._tracks:
            self._tracks[scope] = _Track(Output(*scope))
        return self._tracks[scope]

    def _decode(self, decode: Callable[[bytes], T], body: bytes) -> T:
        try:
            return decode(body)
        except Undecodable as error:
            self._journal.fail(f"the job's stream cannot be read: {error}")


def _scope_of(part: Item | Output) -> Scope:
    return Scope(part.scope, part.inside)


def _describe(item: Item) -> str:
    if not item.scope:
        return "an item that the task emits"
    return f"an item emitted {'in' if item.inside else 'after'} the step {item.scope!r}"
