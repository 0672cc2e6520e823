from datetime import UTC, datetime

from aqworker.formats import previews
from aqworker.formats.records import Awaited


def test_a_deadline_that_no_calendar_has_is_left_out():
    for_ever = datetime.max.replace(tzinfo=UTC).timestamp()
    assert previews.awaited([Awaited("sleep", "nap", for_ever)]) == "the sleep 'nap'"
