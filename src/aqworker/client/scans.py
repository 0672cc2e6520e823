"""Scans of all the tasks in some queues, whether they are in the broker or in the waitlists."""

from collections.abc import Sequence

from aqworker.drivers.backend import Backend
from aqworker.drivers.broker import Lane
from aqworker.drivers.scans import Listed, Scan, ScanPosition, merged
from aqworker.flow_control.waiters import id_in
from aqworker.formats.message import Message, decode_or_none


def due_tasks(backend: Backend, lanes: Sequence[Lane], before: ScanPosition | None = None) -> Scan:
    """Scan the tasks that are ready, held or behind their key, the last to become due first.

    `backend.broker.due_caveat` says what it leaves out.
    """
    keyed = backend.store.waitlists.scan_due(_queues_of(lanes), before)
    return merged(backend.broker.scan_due(lanes, before), keyed, due=True)


def delayed_tasks(
    backend: Backend, lanes: Sequence[Lane], after: ScanPosition | None = None
) -> Scan:
    """Scan the tasks that are not due yet, the first to be due first.

    `backend.broker.delayed_caveat` says what it leaves out.
    """
    keyed = backend.store.waitlists.scan_delayed(_queues_of(lanes), after)
    return merged(backend.broker.scan_delayed(lanes, after), keyed, due=False)


def message_of(listed: Listed) -> Message | None:
    """Return None if it cannot be read. A worker will make a dead letter of it."""
    message = decode_or_none(listed.body)
    if message and listed.merged_into:
        message.id = id_in(listed.merged_into)
    return message


def _queues_of(lanes: Sequence[Lane]) -> list[str]:
    return list(dict.fromkeys(lane.queue for lane in lanes))
