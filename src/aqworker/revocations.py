"""The keys under which revocations are kept, in stores, in workers and in state files."""

import json

from aqworker.message import Message, Stamp

_ANY_TOKEN = "*"


def of_job(id: str, token: str | None) -> str:
    """Without its token, a job stands for any that has its id."""
    return f"job:{_ANY_TOKEN if token is None else token}:{id}"


def of_workflow(id: str) -> tuple[str, str]:
    """A workflow's job has the empty token, and is revoked with that or with any."""
    return of_job(id, ""), of_job(id, None)


def of_stamp(key: str, value: Stamp) -> str:
    """Values are compared as text, so that `7` from a command line matches the number."""
    return f"stamp:{json.dumps([key, value if isinstance(value, str) else json.dumps(value)])}"


def covering(message: Message) -> list[str]:
    """Return the keys of all revocations that would apply to a message."""
    keys = [of_job(message.id, message.token), of_job(message.id, None)]
    for flow in message.flows or ():
        keys += of_workflow(flow.id)
    for key, value in (message.stamps or {}).items():
        keys += [of_stamp(key, each) for each in (value if isinstance(value, list) else [value])]
    return keys


def job_id(key: str) -> str | None:
    return key.split(":", 2)[2] if key.startswith("job:") else None
