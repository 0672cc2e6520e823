"""The entries of a durable job's journal. docs/formats.md describes them for other programs."""

from enum import StrEnum

from msgspec import Raw

from aqworker.formats.message import Message, Versioned, decoder
from aqworker.formats.records import NO_RESULT, Failure, Record
from aqworker.formats.reminders import Recipient

VERSION = 1


class Kind(StrEnum):
    # Appended by the job itself.
    RETURNED = "returned"
    """A step's function returned `value` after it had `lasted`, and was called at `position`."""
    RAISED = "raised"
    """Like RETURNED, with an error in `value`."""
    SENT = "sent"
    """The broker has the work of a `run`."""
    SLEEPING = "sleeping"
    """A sleep has begun, and ends at `until`."""
    LISTENING = "listening"
    """A wait for a signal has begun, and times out at `until`."""
    ELAPSED = "elapsed"
    """A sleep is over, or a wait for a signal has timed out."""
    RECEIVED = "received"
    """A wait has taken the signal at `position`."""
    REFUSED = "refused"
    """The signal at `position` did not fit its wait, which failed the job."""
    VOIDED = "voided"
    """A step or wait is to begin anew: its error ended an attempt, or it was cancelled."""
    CANCELLED = "cancelled"
    """The task cancelled a call, when its run had `lasted` so long."""
    LIMITED = "limited"
    """The soft time limit passed during a call."""
    RESTORED = "restored"
    """The call's cancellation and its soft time limit no longer count."""
    WAIVED = "waived"
    """The call was made to clean up after a failure, so a replay is not expected to make it."""
    BLAMED = "blamed"
    """A `run` had failed or was open when an attempt of the job `job` ended. Empty if no longer."""
    RESUMED = "resumed"
    """The work of a `run` has been resumed, so its failures before `position` no longer count."""
    EMITTED = "emitted"
    """The job was suspended. `value` says what it had emitted by then."""
    CUT_SHORT = "cut_short"
    """The function `name` had `lasted` so long in the background. It gets longer from `until`."""

    # Posted by others.
    SIGNAL = "signal"
    """A signal, with its `value`. A copy of a chain's has the `job` and `position` it came from."""
    NUDGED = "nudged"
    """A chain that the job is a step of has got a signal."""
    CLAIMED = "claimed"
    """Among a chain's signals: the one at `position` goes to the step whose journal is `job`."""
    SUCCEEDED = "succeeded"
    """The work of a `run` has ended in `value`."""
    FAILED = "failed"
    """The work of a `run` has ended in the `failure` of the job `job`."""
    REVOKED = "revoked"
    """Like FAILED, for work that was revoked or purged, or that expired."""


class JournalEntry(Versioned, kw_only=True, omit_defaults=True, gc=False):
    kind: Kind
    name: str = ""
    """The name of the step or the signal."""
    at: float = 0
    """When it was posted or added."""
    value: Raw = NO_RESULT
    inside: bool = False
    """Whether the step was called by another step's function."""
    until: float | None = None
    lasted: float = 0
    position: int = 0
    job: str = ""
    failure: Failure | None = None
    signal: str = ""
    """The signal that a wait is for, if that is not the wait's name."""


decode_entry = decoder(JournalEntry, VERSION, "an entry of a journal")


def job_name(job: Message | Record | Recipient) -> str:
    """Return what stands for a job in a store, where its id alone may be used again."""
    return f"{job.token}:{job.id}"


def key_of(job: Message | Record) -> str:
    """Return the key of a job's journal, whether or not it has one yet."""
    return job.journal or job_name(job)
