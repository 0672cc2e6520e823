"""Signals that are sent to a chain, for whichever of its steps waits for them.

They lie in a journal of the chain's own, which has no holder. A step takes one by posting a claim,
whose id the store accepts only once, and then copies it into its own journal.

A step lists itself as a listener, and then reads the signals. A sender posts its signal, and then
nudges the listeners. So either the step finds the signal, or it is woken to look again.
The sender first leaves a reminder with the signal, so that a worker finishes what it does not.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Set
from functools import partial
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from aqworker.client.journal_endings import UNFINISHED_JOURNAL_TTL
from aqworker.config import names
from aqworker.drivers.backend import Backend
from aqworker.drivers.journals import EncodedEntry, Journals, PostResult, PostTerms
from aqworker.durable import reminders, waking
from aqworker.durable.journal import Journal
from aqworker.errors import AqworkerError
from aqworker.formats import lineage
from aqworker.formats.journal import VERSION, JournalEntry, Kind, decode_entry
from aqworker.formats.message import encode
from aqworker.formats.reminders import VERSION as REMINDER_VERSION
from aqworker.formats.reminders import ChainSignal, Recipient, Reminder
from aqworker.runtime.timing import together

# Each signal has at most one claim and one nudge of a step, so the limits on signals bound these.
_ADDING = PostTerms(None, 2**31 - 1, 2**53)
_LISTING = _ADDING._replace(ttl=2 * UNFINISHED_JOURNAL_TTL)
_ENDED_TTL = 1.0


async def send(backend: Backend, chain: Recipient, signal: ChainSignal) -> PostResult:
    """However this is cut short, a signal that is stored also reaches the steps that wait."""
    journals = backend.store.journals
    reminder = Reminder(v=REMINDER_VERSION, recipient=chain, signal=signal)
    left = await reminders.leave(journals, f"signal:{signal.id}", reminder, waking.LEASE)
    if (posted := await _post_signal(journals, chain, signal)) is not PostResult.STORED:
        await journals.dismiss([left])
        return posted
    with contextlib.suppress(AqworkerError):
        await _follow_up(backend, chain, signal)
        await journals.dismiss([left])
    return posted


async def deliver(backend: Backend, chain: Recipient, signal: ChainSignal) -> None:
    """Do whatever a `send` has not done, and may yet do."""
    if await _post_signal(backend.store.journals, chain, signal) is PostResult.STORED:
        await _follow_up(backend, chain, signal)


async def is_in_use(journals: Journals, chain: str) -> bool:
    return any(await together([journals.head(key(chain)) for key in (_signals_key, _names_key)]))


async def delete(journals: Journals, chain: str) -> None:
    """Delete a chain's signals and its lists of listeners."""
    await delete_journal(journals, _signals_key(chain))
    listened_for = {entry.name for entry in await _entries(journals, _names_key(chain), 0)}
    await together([delete_journal(journals, _listeners_key(chain, name)) for name in listened_for])
    await delete_journal(journals, _names_key(chain))  # last, since it leads to the lists


async def delete_journal(journals: Journals, key: str) -> None:
    """A journal that a run has opened stays."""
    await journals.end(key, "", _ENDED_TTL, keep_entries=False)


async def _post_signal(journals: Journals, chain: Recipient, signal: ChainSignal) -> PostResult:
    line = EncodedEntry(signal.id, bytes(signal.entry))
    terms = PostTerms(signal.ttl, signal.max_entries, signal.max_bytes)
    return (await journals.post(_signals_key(chain.id), line, terms, waking.LEASE))[0]


async def _follow_up(backend: Backend, chain: Recipient, signal: ChainSignal) -> None:
    """Wake the steps that have waited for a signal, now that it is posted."""
    journals = backend.store.journals
    listeners = await _entries(journals, _listeners_key(chain.id, signal.name), 0)
    line = EncodedEntry(signal.id, _encoded(Kind.NUDGED, signal.name))
    keys = dict.fromkeys(each.job for each in listeners)
    await together([waking.post(backend, key, line, _ADDING) for key in keys])
    await reminders.clean_up_later(journals, chain, signalled=time.time())


class _Offer(NamedTuple):
    chain: str
    position: int
    signal: JournalEntry


class ChainSignals:
    """The signals of the chains that a running job is a step of."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        flows = journal.message.flows or ()
        self._chains = {lineage.origin(flow.id) for flow in flows if flow.task is not None}
        self._lengths = dict.fromkeys(map(_signals_key, self._chains), 0)
        self._unclaimed: defaultdict[str, dict[tuple[str, int], _Offer]] = defaultdict(dict)
        self._listening: set[str] = set()
        self._exhausted: set[str] = set()

    def may_have(self, name: str) -> bool:
        return bool(self._lengths) and name not in self._exhausted

    def on_nudge(self, name: str) -> None:
        self._exhausted.discard(name)

    async def fetch(self, wanted: Set[str]) -> None:
        """Copy the oldest signal that has one of these names into the job's journal, if any has."""
        self._exhausted |= wanted  # first, so that a nudge which comes meanwhile counts
        await together([self._listen(name) for name in wanted - self._listening])
        won = await self._catch_up()
        while not won and (offer := self._oldest(wanted)):
            claim = _encoded(Kind.CLAIMED, offer.signal.name, self._journal.key, offer.position)
            line = EncodedEntry(str(offer.position), claim)
            if await self._post(offer.chain, line, _ADDING) is not PostResult.STORED:
                # This step has outlived its chain, whose signals are gone.
                del self._unclaimed[offer.signal.name][offer.chain, offer.position]
            won = await self._catch_up()
        if won:
            self._exhausted -= wanted
        for chain, position, signal in won:
            self._journal.add_entry(replace(signal, job=chain, position=position))
        await self._journal.flush()

    async def _listen(self, name: str) -> None:
        """A repeated post does not extend a journal's life, so ids change from year to year."""
        key, year = self._journal.key, time.time() // UNFINISHED_JOURNAL_TTL
        named = EncodedEntry(names.digest(name, year), _encoded(Kind.LISTENING, name))
        listed = EncodedEntry(names.digest(key, year), _encoded(Kind.LISTENING, name, key))
        for chain in self._chains:
            await self._post(_names_key(chain), named, _LISTING)
            recipient = Recipient(chain, is_chain=True)
            await self._journal.request(partial(reminders.clean_up_later, recipient=recipient))
            await self._post(_listeners_key(chain, name), listed, _LISTING)
        self._listening.add(name)

    async def _catch_up(self) -> list[_Offer]:
        """Return the signals that this job has won and not copied, as a crash can leave one."""
        won = []
        for chain, start in self._lengths.items():
            entries = await self._journal.request(partial(_entries, key=chain, start=start))
            self._lengths[chain] += len(entries)
            for position, entry in enumerate(entries, start):
                if entry.kind is Kind.SIGNAL:
                    self._unclaimed[entry.name][chain, position] = _Offer(chain, position, entry)
                else:
                    offer = self._unclaimed[entry.name].pop((chain, entry.position))
                    if entry.job == self._journal.key:
                        won.append(offer)
        copied = self._journal.history.copied
        return [each for each in won if (each.chain, each.position, each.signal.at) not in copied]

    def _oldest(self, wanted: Set[str]) -> _Offer | None:
        offers = (offer for name in wanted for offer in islice(self._unclaimed[name].values(), 1))
        return min(offers, key=lambda offer: offer.signal.at, default=None)

    async def _post(self, key: str, line: EncodedEntry, terms: PostTerms) -> PostResult:
        posted, _ = await self._journal.request(lambda s: s.post(key, line, terms, waking.LEASE))
        return posted


async def _entries(store: Journals, key: str, start: int) -> list[JournalEntry]:
    entries: list[JournalEntry] = []
    while page := await store.entries(key, start + len(entries)):
        entries += map(decode_entry, page)
    return entries


def _signals_key(chain: str) -> str:
    """`chain` is an id without its generation. No job's key begins like these three."""
    return f"chain:{chain}"


def _names_key(chain: str) -> str:
    return f"listened:{chain}"


def _listeners_key(chain: str, signal: str) -> str:
    return f"listeners:{names.digest(chain, signal)}"


def _encoded(kind: Kind, name: str, job: str = "", position: int = 0) -> bytes:
    return encode(JournalEntry(v=VERSION, kind=kind, name=name, job=job, position=position))
