"""Checking that a `terminate` really stopped its jobs."""

from collections.abc import Iterable, Sequence
from typing import Any

from aqworker.client import Client
from aqworker.client.following import KnownJob, records_of
from aqworker.control.poll import Answers
from aqworker.formats.records import JobState, clip

PATIENCE = 5.0
"""How long a busy worker may take to say that it has stopped a job."""


def is_confirmed(id: str, replies: Iterable[Any]) -> bool:
    """Whether a worker says that it has stopped this job."""
    lists = (str(reply.get("ok")).removeprefix("terminate: ") for reply in replies)
    return any(f", {id}, " in f", {stopped}, " for stopped in lists)


async def why_unconfirmed(
    client: Client, ids: Sequence[str] | None, answers: Answers
) -> str | None:
    """Say why a job may run on, if one may. Without `ids`, the jobs were chosen by stamps."""
    replies = answers.replies.values()
    if errors := [reply["error"] for reply in replies if "error" in reply]:
        return "; ".join(errors)
    if ids is None:
        running = [] if answers.from_addressed else ["the jobs"]
    else:
        unconfirmed = [id for id in ids if not is_confirmed(id, replies)]
        records = await records_of(client.session().backend, list(map(KnownJob, unconfirmed)))
        states = [record.state if record else JobState.UNKNOWN for record in records]
        # A job reads as PENDING for a moment after it starts, and for longer on a blocked worker.
        running = [
            id
            for id, state in zip(unconfirmed, states, strict=True)
            if id in answers.vanished
            or state is JobState.STARTED
            or not (state.final or answers.from_addressed)
        ]
    return unanswered(running, answers.missing) if running else None


def unanswered(jobs: Sequence[str], silent: Sequence[str]) -> str:
    who = ", ".join(silent) or "a worker"
    return f"{who} did not answer, so {clip(', '.join(jobs), 500)} may still run to the end"
