"""Pausing or resuming a queue: first the store, which binds later workers, then the live ones."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass

from aqworker.client import Client
from aqworker.config import names
from aqworker.control.caller import Audience, Caller
from aqworker.control.poll import Answers
from aqworker.errors import BrokerUnavailable, InvalidArgument

MAX_PAUSED = 1000
REREAD_INTERVAL = 5.0
"""The seconds between a worker's reads of the paused queues."""

_LATER = f"A worker that can reach the store obeys within {REREAD_INTERVAL:g} s"

DoubtAbout = Callable[[str, Collection[str]], Awaitable[str | None]]
"""Takes a queue's name and the queues that workers consume, and says why it may be a typo."""


@dataclass(frozen=True, slots=True)
class PauseResult:
    """What `app.queues.pause` or `resume` has done. The change is stored in any case."""

    changed: bool
    """False if the queue was paused already, or for `resume`, if it was not paused."""
    confirmed: bool
    """Whether every live worker has answered that it obeys."""
    warnings: tuple[str, ...] = ()
    """What an operator should know: who has not confirmed, or that the name may be a typo."""


async def pause(client: Client, queue: str, to: Audience, doubt_about: DoubtAbout) -> PauseResult:
    client.require_store("pausing a queue")
    store = client.session().backend.store
    if len(await store.paused_queues() - {queue}) >= MAX_PAUSED:
        raise InvalidArgument(
            f"cannot pause {queue!r}: {MAX_PAUSED:,} queues are paused, which is the most. "
            "Resume those that are no longer in use"
        )
    changed = await store.set_paused(queue, True)
    try:
        answers = await Caller.of(client).ask("_pause", {"queue": queue}, to)
    except BrokerUnavailable as error:
        return _untold(changed, error)
    consumed = {name for reply in answers.replies.values() for name in reply.get("queues", ())}
    return _result(changed, answers, await doubt_about(queue, consumed))


async def resume(client: Client, queue: str, to: Audience) -> PauseResult:
    client.require_store("resuming a queue")
    store = client.session().backend.store
    changed = await store.set_paused(queue, False)
    hint = "" if changed else suggestion(queue, await store.paused_queues())
    try:
        answers = await Caller.of(client).ask("_resume", {}, to)
    except BrokerUnavailable as error:
        return _untold(changed, error)
    return _result(changed, answers, hint and f"No queue named {queue!r} is paused.{hint}")


def list_queues(queues: Iterable[str], paused: Collection[str]) -> str:
    return ", ".join(f"{queue} (paused)" if queue in paused else queue for queue in queues)


def report(queue: str, paused: bool, result: PauseResult) -> str:
    """Tell an operator what a pause or a resume has changed."""
    if paused:
        return f"Paused {queue}." if result.changed else f"{queue} was paused already."
    return f"Resumed {queue}." if result.changed else f"{queue} was not paused."


def suggestion(queue: str, known: Collection[str]) -> str:
    """Like `names.suggestion`, and it also finds a name that was typed in capitals."""
    return names.suggestion(queue, known) or names.suggestion(queue.lower(), known)


def _untold(changed: bool, error: BrokerUnavailable) -> PauseResult:
    warning = f"The workers could not be told: {str(error).rstrip('.')}. {_LATER}"
    return PauseResult(changed, False, (warning,))


def _result(changed: bool, answers: Answers, doubt: str | None) -> PauseResult:
    warnings = [
        f"{node!r} has not confirmed: {reply['error']}"
        for node, reply in answers.replies.items()
        if "error" in reply
    ]
    if answers.missing or not answers.from_everyone:
        silent = ", ".join(map(repr, answers.missing)) or "some of the workers"
        warnings.append(f"No answer came from {silent}. {_LATER}")
    return PauseResult(changed, not warnings, (*warnings, doubt) if doubt else tuple(warnings))
