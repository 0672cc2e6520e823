"""Merging sources into pages."""

from aqworker.drivers.history import position_of
from aqworker.formats.message import Message
from aqworker.formats.records import JobState, record_of
from aqworker.history import cursors
from aqworker.history.paging import Merge, Row, Snapshot

RECORDS = [record_of(Message(v=1, id=id, task="t", sent=1), JobState.STARTED) for id in "cba"]


class Fixed(Snapshot):
    def __init__(self, name, mark):
        super().__init__(mark)
        self.name = name

    async def _find(self):
        return [Row(position_of(each), each) for each in RECORDS if position_of(each) < self.below]


async def test_a_job_that_two_sources_have_is_not_repeated_on_the_next_page():
    cursor, listed = cursors.Cursor(), []
    while cursor:
        sources = [Fixed(name, mark) for name in "xy" if (mark := cursor.mark(name))]
        page = await Merge(sources, cursor, lambda record: False).page(limit=1, seconds=60)
        listed += [job.id for job in page]
        cursor = page.next and cursors.parse(page.next)
    assert listed == ["c", "b", "a"]
