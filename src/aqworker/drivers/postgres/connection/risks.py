"""What about a server can lose or expose the tasks that it has accepted."""

import ipaddress
import os

from aqworker.drivers.postgres.connection.pool import Pool

_SETTINGS = """
    SELECT current_setting('fsync') = 'on', current_setting('autovacuum') = 'on',
        current_setting('synchronous_standby_names') <> ''
"""


async def risks(pool: Pool) -> list[str]:
    """Return the ends of sentences that start with the server's URL."""
    [(fsyncs, vacuums, waits_for_standby)] = await pool.fetch(_SETTINGS)
    dialer, found = pool.dialer, []
    if not fsyncs:
        found.append("has fsync off, so a power cut can lose or corrupt tasks. Turn it on")
    if not vacuums:
        found.append("has autovacuum off, so aqworker's tables will grow for ever. Turn it on")
    if len(pool.url.addresses) > 1 and not waits_for_standby:
        found.append(
            "names several servers, but commits wait for no standby, so a failover can lose "
            "the latest tasks. Set synchronous_standby_names"
        )
    has_chosen = "sslmode" in dialer.options or "PGSSLMODE" in os.environ
    if not has_chosen and dialer.peer and ipaddress.ip_address(dialer.peer).is_global:
        found.append(
            "is on the internet, and its certificate is not checked. "
            "Add ?sslmode=verify-full, or accept the risk with another sslmode"
        )
    return found
