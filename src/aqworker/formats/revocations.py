"""The keys under which revocations are kept."""

import json

from aqworker.formats.message import Message, Stamp, Versioned, decoder, encode

VERSION = 1

_ANY_TOKEN = "*"
_WORK = "work:"


class _Expiries(Versioned):
    revoked: dict[str, float]


_decode = decoder(_Expiries, VERSION, "a list of revocations")


def encode_expiries(expiries: dict[str, float]) -> bytes:
    """Encode when each key expires, for a state file or a page on RabbitMQ."""
    return encode(_Expiries(VERSION, expiries))


def decode_expiries(body: bytes) -> dict[str, float]:
    return _decode(body).revoked


def of_job(id: str, token: str | None) -> str:
    """With no token, the key revokes every job that has this id."""
    return f"job:{_ANY_TOKEN if token is None else token}:{id}"


def of_vanished(id: str, token: str) -> str:
    """For a running job that was ended because its worker was silent. That worker must stop."""
    return f"vanished:{token}:{id}"


def of_workflow(id: str) -> tuple[str, str]:
    """A workflow's job has the empty token, so either of two keys revokes it."""
    return of_job(id, ""), of_job(id, None)


def of_work(journal: str) -> str:
    """For the job that has a journal, those that resume it, and all that they send with `run`."""
    return f"{_WORK}{journal}"


def of_stamp(key: str, value: Stamp) -> str:
    """Values are compared as text, so that `7` from a command line matches the number."""
    return f"stamp:{json.dumps([key, value if isinstance(value, str) else json.dumps(value)])}"


def of_error_task(workflow: str) -> str:
    """Kept once a purge has sent a workflow's error task, which must not be sent again."""
    return f"error:{workflow}"


def covering(message: Message) -> list[str]:
    """Return the keys of all revocations that would apply to a message."""
    keys = [of_job(message.id, message.token), of_job(message.id, None)]
    if message.journal:
        keys.append(of_work(message.journal))
    for flow in message.flows or ():
        keys += of_workflow(flow.id)
        if flow.caller is not None:
            keys += [of_work(flow.caller.journal), *flow.caller.revoked_by]
    for key, value in (message.stamps or {}).items():
        keys += [of_stamp(key, each) for each in (value if isinstance(value, list) else [value])]
    return list(dict.fromkeys(keys))  # or inherited keys would repeat with every generation


def of_all_around(step: Message) -> list[str]:
    """Return the keys of the chains and callers that a step is part of, at any depth."""
    keys = [of_job(flow.id, "") for flow in step.flows or () if flow.task is not None]
    for flow in step.flows or ():
        if flow.caller is not None:
            above = (k for k in flow.caller.revoked_by if is_of_one_job(k) or k.startswith(_WORK))
            keys += [of_work(flow.caller.journal), *above]
    return list(dict.fromkeys(keys))


def is_of_one_job(key: str) -> bool:
    """Whether the key has a token. Only such a key makes a waiting job read as REVOKED."""
    return key.startswith("job:") and not key.startswith(of_job("", None))


def job_id(key: str) -> str | None:
    return key.split(":", 2)[2] if key.startswith("job:") else None
