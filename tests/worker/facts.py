"""Facts for the worker's pure core: builders for tables, and strategies for properties."""

from hypothesis import strategies as st
from msgspec import Raw

from aqworker import Limit, Retry, Settings
from aqworker.client import lanes
from aqworker.drivers.broker import Delivery
from aqworker.drivers.journals import JournalWriter
from aqworker.drivers.waitlists import Hold
from aqworker.formats import records
from aqworker.formats.message import Flow, Keys, Message, encode
from aqworker.formats.records import Awaited, Failure, JobState, record_of
from aqworker.task_options import TaskSpec
from aqworker.worker.reservations import Permit
from aqworker.worker.run import outcomes
from aqworker.worker.settle.facts import Arrival, RunEnd

SETTINGS = Settings(task_max_crashes=3, task_unknown_grace=60)
FAILURE = Failure("ValueError", "no good", "Traceback ...")
SUSPENDED = outcomes.Suspended(
    JournalWriter(":job", 0, 0, "run"), 3, None, (Awaited("signal", "go"),)
)
IN_A_CHAIN = [Flow("chain", "last")]


def message(**fields):
    return Message(**{"v": 1, "id": "job", "task": "work", "sent": 1.0} | fields)


def spec(**options):
    return TaskSpec(**{"name": "work", "executor": "loop", "acks_late": True} | options)


def delivery(sent, track=lanes.INLINE, keyed=False, **fields):
    """One that is `keyed` has been taken from the store."""
    permit = Permit(Hold(f":{sent.id}", sent.turn, 1), 0, is_void=False) if keyed else None
    return Delivery(lanes.lane("default", track, sent.priority), encode(sent), permit, **fields)


def sometimes(strategy):
    return st.none() | strategy


keys = sometimes(st.sampled_from([Keys(), Keys(ordered_by="order", fair_by="tenant")]))
messages = st.builds(
    message,
    args=st.just(Raw(b'[1,"two"]')),
    tracked=st.booleans(),
    attempt=st.integers(1, 4),
    turn=st.integers(0, 5),
    crashes=st.integers(0, 2),
    deaths=st.sampled_from([0, 0, 0, 1, 2, 12, 16]),
    deferred=st.sampled_from([0, 5, 60]),
    priority=st.sampled_from([0, 3]),
    expires=sometimes(st.just(2.0)),
    stamps=sometimes(st.just({"tenant": 7})),
    limit_key=sometimes(st.just("tenant")),
    keys=keys,
    hidden=st.booleans(),
) | st.builds(message, flows=st.just(IN_A_CHAIN), keys=keys, attempt=st.integers(1, 4))

specs = st.builds(
    spec,
    executor=st.sampled_from(["loop", "process"]),
    acks_late=st.booleans(),
    retry=sometimes(st.just(Retry(3))),
    limit=sometimes(st.just(Limit(concurrency=2, rate="5/s"))),
)

STOPPED = [outcomes.Interrupted(), outcomes.Revoked()]
AFTER_BEGINNING = [
    *STOPPED,
    outcomes.Returned(Raw(b"42")),
    outcomes.Raised(FAILURE, retryable=False),
    outcomes.Raised(FAILURE, retryable=True),
    outcomes.RetryRequested(FAILURE, 7),
    outcomes.RetryRequested(FAILURE, 7, is_rate_limited=True),
    outcomes.Rejected(FAILURE, requeue=False),
    outcomes.Rejected(FAILURE, requeue=True),
    outcomes.Crashed(FAILURE, alone=True),
    outcomes.Crashed(FAILURE, "cell", alone=False),
]
BEFORE_BEGINNING = [*STOPPED, outcomes.Expired(), outcomes.Throttled(2)]


@st.composite
def run_ends(draw):
    sent, options, began = draw(messages), draw(specs), draw(st.booleans())
    outcome = draw(st.sampled_from(AFTER_BEGINNING if began else BEFORE_BEGINNING))
    keyed = bool(sent.keys or options.limit)
    return RunEnd(
        delivery(sent, options.track, keyed, crashes=draw(st.integers(0, 1))),
        sent,
        options,
        outcome,
        began,
        marked=not options.acks_late and (began or (outcome in STOPPED and draw(st.booleans()))),
        revoked=draw(st.booleans()),
    )


@st.composite
def arrivals(draw):
    sent, track = draw(messages), draw(st.sampled_from(lanes.TRACKS))
    rarely = st.sampled_from([False, False, False, True])
    started, record = draw(rarely), None
    if sent.tracked and draw(rarely):
        state = draw(st.sampled_from([each for each in JobState if each is not JobState.UNKNOWN]))
        failure = {JobState.FAILURE: FAILURE, JobState.REVOKED: records.REVOKED}.get(state)
        record = record_of(sent, state, failure=failure)
    keyed = bool(sent.keys) and not draw(rarely)
    return Arrival(
        delivery(sent, track, keyed, crashes=draw(st.integers(started, 2)), started=started),
        sent,
        None if draw(rarely) else draw(specs),
        track,
        accepted=not draw(rarely),
        revoked=draw(rarely),
        purged=draw(rarely),
        record=record,
    )
