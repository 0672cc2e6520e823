"""Acting on a delayed task."""

from aqworker.client.following import KnownJob
from aqworker.control import revoking
from aqworker.monitor.actions import jobs
from aqworker.monitor.monitor import Monitor


async def revoke(monitor: Monitor, job: KnownJob) -> str:
    """A job with no record is otherwise revoked only for a few hours, however late it is due."""
    report = await jobs.revoke(monitor, job.id, terminate=False)
    await revoking.revoke_known(monitor.app._client, [job], terminate=False, signal="SIGTERM")
    return report
