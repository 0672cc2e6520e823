"""Acting on one job."""

from aqworker.control import terminating
from aqworker.control.shapes import MAY_STILL_OBEY
from aqworker.events.views import FINAL
from aqworker.monitor.actions.refusals import PATIENCE, NotObeyed
from aqworker.monitor.monitor import Monitor


async def revoke(monitor: Monitor, id: str, terminate: bool) -> str:
    app, task = monitor.app, await monitor.jobs.glance(id)
    if task is not None and task.state in FINAL:
        raise NotObeyed(f"{id} has ended already")
    replies = await app.control.revoke(id, terminate, reply=True, timeout=PATIENCE)
    bodies = [body for reply in replies for body in reply.values()]
    for body in (body for body in bodies if "error" in body):
        raise NotObeyed(body["error"])
    task = await monitor.jobs.glance(id)
    if terminate and terminating.is_confirmed(id, bodies):
        return f"Revoked {id}"
    if task is not None and task.state in FINAL - {"REVOKED"}:
        raise NotObeyed(f"{id} has ended already")
    if replies.not_terminated:
        raise NotObeyed(replies.not_terminated)
    if task is not None and task.state == "STARTED":
        if terminate:
            silence = terminating.unanswered([id], [task.hostname] if task.hostname else [])
            raise NotObeyed(f"{silence}. {MAY_STILL_OBEY}")
        return f"{id} runs on, but will not retry. To stop it, terminate it"
    if replies.missing and (task is None or task.state != "REVOKED"):
        return f"{id} is revoked, but {', '.join(replies.missing)} did not answer, and may have it"
    return f"Revoked {id}"
