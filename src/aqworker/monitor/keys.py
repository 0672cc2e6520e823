"""The keys that have the most jobs in a queue."""

import asyncio
import heapq
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Literal

from aqworker.client.scans import message_of
from aqworker.drivers.scans import MessageState
from aqworker.drivers.waitlists import SAMPLE, Sampled, Waitlists
from aqworker.formats.masking import HIDDEN, has_secrets

Option = Literal["ordered_by", "fair_by", "limit_key", "debounce"]

_MOST_SHOWN = 20
_MOST_COVERED = 200_000
_LEAST_HITS = 4
"""A key that a sample has met fewer times may have a single job."""
_MOST_TASKS = 5


@dataclass(frozen=True, slots=True)
class BusyKey:
    option: Option
    key: str
    """`<hidden>` if its jobs keep arguments from operators, since a key is often one of those."""
    tasks: list[str]
    waiting: int | None
    """Jobs that no worker holds, delayed ones too. None if they are too few for the sample."""
    running: int


@dataclass(frozen=True, slots=True)
class BusyKeys:
    keys: list[BusyKey] = field(default_factory=list)
    is_estimate: bool = False
    notes: list[str] = field(default_factory=list)


@dataclass(slots=True)
class _Tally:
    waiting: int = 0
    running: int = 0
    examples: dict[str, Sampled] = field(default_factory=dict)
    """The newest job of each task, which is the least likely to end before it is read."""


async def busiest_keys(waitlists: Waitlists, queue: str, unhidden: Container[str]) -> BusyKeys:
    """Count a small queue's keys exactly, and estimate those of a large one from a sample."""
    if not (total := sum(await waitlists.count(queue))):
        return BusyKeys()
    one_in = 1 if total <= SAMPLE else math.ceil(1.05 * min(total, _MOST_COVERED) / SAMPLE)
    sample = await waitlists.sample(queue, one_in)
    tallies: dict[tuple[Option, str], _Tally] = {}
    for job in sample:
        for key in _keys_of(job):
            tally = tallies.setdefault(key, _Tally())
            tally.running += job.standing is MessageState.HELD
            tally.waiting += job.standing is not MessageState.HELD
            tally.examples[job.task] = job

    def waiting(tally: _Tally) -> int | None:
        return tally.waiting * one_in if one_in == 1 or tally.waiting >= _LEAST_HITS else None

    async def describe(option: Option, tally: _Tally) -> BusyKey | None:
        jobs = list(tally.examples.values())[:_MOST_TASKS]
        found = await asyncio.gather(*(waitlists.read_sampled(queue, job) for job in jobs))
        messages = [message for each in found if each and (message := message_of(each))]
        if not messages:
            return None
        is_open = len(messages) == len(tally.examples) and all(
            each.task in unhidden and not has_secrets(each) for each in messages
        )
        key = getattr(messages[0] if option == "limit_key" else messages[0].keys, option, None)
        tasks = sorted(each.task for each in messages)
        return BusyKey(
            option, key if is_open and key else HIDDEN, tasks, waiting(tally), tally.running
        )

    known = [
        (option, each) for (option, _), each in tallies.items() if waiting(each) or each.running
    ]
    top = heapq.nlargest(_MOST_SHOWN, known, key=lambda x: (waiting(x[1]) or 0) + x[1].running)
    keys = [busy for each in top if (busy := await describe(*each))]
    held = sum(job.standing is MessageState.HELD for job in sample)
    notes = list(_notes(total, one_in, len(known), held)) if tallies else []
    return BusyKeys(keys, one_in > 1, notes)


def _keys_of(job: Sampled) -> Iterator[tuple[Option, str]]:
    if job.sequence:  # see `sequence_of`
        yield "debounce" if ":" in job.sequence else "ordered_by", job.sequence
    if job.fair_key:
        yield "fair_by", job.fair_key
    if job.limit_key:
        yield "limit_key", job.limit_key


def _notes(total: int, one_in: int, keys: int, held: int) -> Iterator[str]:
    if one_in > 1:
        jobs = f"{total:,} keyed jobs"
        yield (
            f"The counts of queued jobs are estimates, from one in {one_in} of "
            + (f"the oldest {_MOST_COVERED:,} of {jobs}" if total > _MOST_COVERED else jobs)
            + f". A key with fewer than about {_LEAST_HITS * one_in:,} jobs may be missing."
        )
    if keys > _MOST_SHOWN:
        yield f"These are the {_MOST_SHOWN} busiest of {'at least ' * (one_in > 1)}{keys:,} keys."
    if held >= SAMPLE:
        yield f"Only {SAMPLE:,} of the running jobs were counted."
