import pytest

from aqworker.formats.message import Cohort, Message, PastAttempt
from aqworker.formats.records import Awaited, Failure, JobState, Progress, record_of

PLAIN = {"v": 1, "id": "job", "task": "work"}
FROM_THE_MESSAGE = {
    "earlier": (PastAttempt(1, "ValueError", "no good", 1.0),),
    "journal": ":job",
    "parent": "mother",
    "root": "grandmother",
    "workflow": "chain",
    "cohort": Cohort("group", 2),
    "unique": "0" * 32,
    "unique_for": 60,
    "queue": "billing",
    "by_name": True,
    "memo": "note",
}
FROM_THE_WORKER = {
    "progress": Progress(0),
    "failure": Failure("ValueError", ""),
    "waiting_for": (Awaited("signal", "go"),),
}


@pytest.mark.parametrize(("field", "value"), FROM_THE_MESSAGE.items())
def test_a_record_keeps_a_rare_field_that_its_message_has_alone(field, value):
    record = record_of(Message(**PLAIN, **{field: value}), JobState.STARTED)
    assert getattr(record, field) == value


@pytest.mark.parametrize(("field", "value"), FROM_THE_WORKER.items())
def test_a_record_keeps_a_rare_field_that_it_is_given_alone(field, value):
    record = record_of(Message(**PLAIN), JobState.STARTED, **{field: value})
    assert getattr(record, field) == value
