"""The record of a debounced job, which shows the arguments of its burst's last call."""

from collections.abc import Mapping

from msgspec.structs import replace

from aqworker.client import entries
from aqworker.client.prepare import PreparedJob, pending_record
from aqworker.drivers.store import Store, of_arguments
from aqworker.flow_control.waiters import id_in


async def record(store: Store, last_calls: Mapping[str, PreparedJob]) -> None:
    """Each call is under the name of the job that the waitlist has merged it into."""
    rows = []
    for name, call in last_calls.items():
        if call.pending is not None:
            burst = pending_record(replace(call.message, id=id_in(name)), call.outgoing.lane.queue)
            is_listed = call.pending.listing is not None
            rows.append(entries.of_record(burst, 0, call.outgoing.delay, is_listed))
    await store.write_in_batches(rows)
    # Otherwise the first write of large arguments stands.
    if large := [("", each.space + each.id, each.body) for each in of_arguments(rows)]:
        await store.overwrite(large)
