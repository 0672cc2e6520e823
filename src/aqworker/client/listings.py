"""Where a job's record puts it in the list of jobs. No I/O."""

from aqworker.drivers.history import INDEX_OF, Index, Listing, labels, microseconds
from aqworker.formats.records import Record
from aqworker.formats.search import text_of_record

_FAILED = Index.FAILED
_MAX_TEXT = 7000
"""A failure with a longer search text has none in its index, so every search reads its record."""


def of_record(record: Record) -> Listing:
    if (index := INDEX_OF[record.state]) is _FAILED:
        return of_failure(record, record.id)
    return Listing(record.id, microseconds(record.sent or record.at), index)


def of_failure(record: Record, key: str) -> Listing:
    text = b""
    if not record.args_size and len(record.args) + len(record.kwargs) < 4 * _MAX_TEXT:
        # A word of a search has no space in it, so neither order nor repeats matter.
        words = " ".join(dict.fromkeys(text_of_record(record).split()))
        own = labels(record.state, record.task, record.sent_to)
        text = b" ".join([words.encode(errors="replace"), *own])
    at = microseconds(record.sent or record.at)
    return Listing(record.id, at, Index.FAILED, key, text if len(text) <= _MAX_TEXT else b"")
