"""What one enqueue sends."""

from collections.abc import Callable, Iterable

from msgspec import Struct, field

from aqworker.client.result_channel import Mailbox
from aqworker.drivers.broker import Lane
from aqworker.drivers.store import Entry
from aqworker.drivers.transaction import Transaction
from aqworker.errors import InvalidArgument
from aqworker.formats.message import Message


class Draft(Struct, gc=False):
    """A message on its way out. If another job has its unique key, it gets that job's id."""

    message: Message
    lane: Lane
    delay: float = 0
    mailbox: Mailbox | None = None
    """Set when it is sent, if the job's records will come as replies."""
    on_release: "list[Callable[[Draft], None]] | None" = None
    """Set while a `deferred` block holds the draft. Its `Job` learns the final id through these."""
    is_staged: bool = False
    """Whether it went into a transaction, so that its unique key is claimed only later."""
    behind: str | None = None
    """For a chain's job: its sender's id, if any step cannot start until that job has ended."""


class Plan(Struct, gc=False):
    starts: list[Draft] = field(default_factory=list)
    """The messages to publish now."""
    later: list[Draft] = field(default_factory=list)
    """The steps that workers will publish as a workflow advances."""
    promised: list[Draft] = field(default_factory=list)
    """The later steps for which the sender has a `Job`. They read as PENDING from the start."""
    entries: list[Entry] = field(default_factory=list)
    """Whatever else must be in the store first."""
    transaction: Transaction | None = None
    """The application's transaction that all this is part of."""

    def extend(self, other: "Plan") -> None:
        self.starts += other.starts
        self.later += other.later
        self.promised += other.promised
        self.entries += other.entries


def only_transaction(named: Iterable[Transaction | None]) -> Transaction | None:
    """Return the transaction that the parts of one send name, if any does."""
    transactions = {id(each.source): each for each in named if each is not None}
    if len(transactions) > 1:
        raise InvalidArgument(
            "calls that are enqueued together cannot have different transactions. "
            "Nothing was enqueued"
        )
    return next(iter(transactions.values()), None)
