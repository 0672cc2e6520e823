"""The JSON that the functions in the application's transaction take."""

import base64
import json
from collections.abc import Sequence

from aqworker.config.names import digest
from aqworker.drivers.broker import Outgoing
from aqworker.drivers.outbox import Insert, Name, Staged
from aqworker.drivers.postgres.names import escaped
from aqworker.drivers.postgres.schema import script
from aqworker.drivers.store import Entry, Space, of_arguments
from aqworker.drivers.timetable import ScheduleChange
from aqworker.errors import PayloadTooLarge
from aqworker.formats.message import new_id

MAX_REQUEST = 200 * 2**20
"""One send is one statement, so that it is all or nothing, and a jsonb value ends at 256 MiB."""


def key_of(name: Name | Entry) -> bytes:
    return (name.space + name.id).encode()


def sequence_key(namespace: str, sequence: str) -> str:
    return digest(namespace, sequence)


def for_reserve(namespace: str, names: Sequence[Name]) -> str:
    locks = [int(digest(namespace, *name)[:15], 16) for name in names]
    return _json(ns=namespace, locks=locks, names=list(map(key_of, names)))


def for_enqueue(namespace: str, insert: Insert) -> str:
    request = _json(
        ns=namespace,
        version=script.VERSION,
        send=insert.entries and new_id(),
        jobs=[_job(namespace, job) for job in insert.jobs],
        entries=list(map(_entry, insert.entries)),
        direct=list(map(_message, insert.direct)),
        direct_entries=list(
            map(_entry, [*insert.direct_entries, *of_arguments(insert.direct_entries)])
        ),
    )
    if len(request) > MAX_REQUEST:
        raise PayloadTooLarge(
            f"these tasks take {len(request):,} bytes, and one enqueue can add at most "
            f"{MAX_REQUEST:,} to a transaction. Enqueue them in several parts. Nothing was enqueued"
        )
    return request


def for_change(namespace: str, change: ScheduleChange) -> str:
    fields = change._asdict() | {"name": change.name.encode()}
    return _json(ns=namespace, version=script.VERSION, **fields)


def _message(message: Outgoing) -> dict[str, object]:
    queue, track = message.lane
    return {"queue": escaped(queue), "track": track, "delay": message.delay, "body": message.body}


def _job(namespace: str, job: Staged) -> dict[str, object]:
    key = job.unique and key_of(Name(Space.UNIQUE, job.unique))
    return _message(job.outgoing) | {
        "job": job.id.encode(),
        "unique_key": key,
        "record": job.record,
        "sequence": job.sequence and sequence_key(namespace, job.sequence),
    }


def _entry(entry: Entry) -> dict[str, object]:
    return {
        "key": key_of(entry),
        "token": entry.token,
        "step": entry.step,
        "ttl": entry.ttl,
        "body": entry.body,
        "final": entry.final,
        "sent": entry.listing and entry.listing.at,
    }


def _json(**fields: object) -> str:
    """ASCII, so that the connection's encoding does not matter. Empty fields are left out."""
    given = {name: value for name, value in fields.items() if value}
    return json.dumps(given, default=lambda data: base64.b64encode(data).decode())
