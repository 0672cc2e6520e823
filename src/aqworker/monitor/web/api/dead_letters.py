"""The dead letters."""

import functools
from collections.abc import AsyncGenerator, Callable
from dataclasses import fields
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct
from starlette.routing import Route

from aqworker.dead_letters import DeadLetter, bulk
from aqworker.dead_letters.api import source_of
from aqworker.dead_letters.filters import Filter, LetterFilters
from aqworker.dead_letters.letter import short_arguments
from aqworker.dead_letters.source import LetterSource
from aqworker.dead_letters.surveys import Page, Survey, Watermark
from aqworker.errors import InvalidArgument
from aqworker.formats import message
from aqworker.formats.codec import read_plain
from aqworker.monitor.actions import dead_letters as actions
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.web.api.live import LiveAnswer
from aqworker.monitor.web.api.routing import SlowCache, route

_Action = Callable[[LetterSource, bulk.Choice], AsyncGenerator[bulk.Outcome]]


class _Filters(Struct):
    queue: str = ""
    task: str = ""
    error: str = ""
    q: str = ""
    group: str = ""

    def as_keywords(self) -> LetterFilters:
        given = self.task, self.error, self.q, self.group
        task, error, search, group = (each.strip() or None for each in given)
        return LetterFilters(task=task, error=error, search=search, group=group)


class _Letters(_Filters):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class _Search(_Filters):
    limit: Annotated[int, Meta(ge=1, le=200)] = 50
    after: str = ""
    oldest: bool = False


class _Letter(Struct, forbid_unknown_fields=True):
    id: str
    """The letter's key, or its job's id."""
    queue: str


class _Named(Struct):
    id: str
    queue: str | None = None


class _Chosen(Struct, forbid_unknown_fields=True):
    key: str
    queue: str


class _Matching(_Filters, forbid_unknown_fields=True, kw_only=True):
    as_of: dict[str, Watermark]


class _Many(Struct, forbid_unknown_fields=True):
    letters: list[_Chosen] | None = None
    matching: _Matching | None = None


class DeadLettersApi:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._app = monitor.app
        self._source = source_of(monitor.app.dead_letters)
        self._letters: SlowCache[object] = SlowCache()

    def routes(self) -> list[Route]:
        return [
            route("GET", "dead", _Letters, self._dead),
            route("GET", "dead/search", _Search, self._search),
            route("GET", "dead/letter", _Named, self._letter),
            route("POST", "dead/replay", _Letter, self._replay),
            route("POST", "dead/discard", _Letter, self._discard),
            route("POST", "dead/replay-many", _Many, functools.partial(self._many, bulk.replay)),
            route("POST", "dead/discard-many", _Many, functools.partial(self._many, bulk.discard)),
        ]

    async def _dead(self, wanted: _Letters) -> object:
        async def read() -> object:
            letters, filters = list[object](), wanted.as_keywords()
            for queue in await self._queues(wanted):
                if (room := wanted.limit - len(letters)) > 0:
                    found = await self._app.dead_letters.list(queue, limit=room, **filters)
                    letters += (_row(letter.redacted()) for letter in found)
            return letters

        counts = {name: stats.dead for name, stats in self._monitor.queues.stats.items()}
        return await self._letters.get((wanted, counts), read)

    async def _search(self, search: _Search) -> object:
        wanted = Filter.of(search.as_keywords())
        page = Page(search.limit, search.after, newest_first=not search.oldest)
        survey = Survey(self._source, await self._queues(search), wanted, page)
        is_backwards = not search.oldest and self._source.broker.reads_dead_backwards

        def report() -> dict[str, Any]:
            found = survey.findings()
            return {field.name: getattr(found, field.name) for field in fields(found)} | {
                "letters": [*map(_in_full, found.letters)],
                "reads_from": "newest" if is_backwards else "oldest",
            }

        return LiveAnswer(survey.run, report, survey.stop)

    async def _letter(self, letter: _Named) -> object:
        return _in_full(await self._app.dead_letters.get(letter.id, queue=letter.queue))

    async def _replay(self, letter: _Letter) -> object:
        return {"ok": await actions.replay(self._monitor, letter.id, letter.queue)}

    async def _discard(self, letter: _Letter) -> object:
        return {"ok": await actions.discard(self._monitor, letter.id, letter.queue)}

    async def _many(self, act: _Action, many: _Many) -> object:
        action = actions.BulkAction(act(self._source, await self._choice(many)))

        def report() -> dict[str, Any]:
            refusals = [each._asdict() | {"error": str(each.error)} for each in action.refusals]
            return {"done": action.done, "refused": action.refused, "refusals": refusals}

        return LiveAnswer(action.run, report, action.stop)

    async def _choice(self, many: _Many) -> bulk.Choice:
        if many.letters and not many.matching:
            names = [(await self._app.queues.names(each.queue))[0] for each in many.letters]
            return bulk.Selection([*zip(names, (each.key for each in many.letters), strict=True)])
        if (matching := many.matching) and many.letters is None:
            wanted = Filter.of(matching.as_keywords())
            # The search may have been made by another process, which knew of other queues.
            names = [matching.queue] if matching.queue else [*matching.as_of]
            queues = await self._app.queues.names(*names) if names else []
            return bulk.Matching(queues, wanted, matching.as_of)
        raise InvalidArgument("give either `letters`, with at least one, or `matching`")

    async def _queues(self, wanted: _Filters) -> list[str]:
        if wanted.queue:
            return await self._app.queues.names(wanted.queue)
        return list(self._monitor.queues.stats) or await self._app.queues.names()


def _row(shown: DeadLetter) -> dict[str, object]:
    unread = None if shown.has_body else "(large: see `aqworker dead show`)"
    args, kwargs = short_arguments(shown) or (unread, None)
    return {
        "key": shown.key,
        "id": shown.id,
        "queue": shown.queue,
        "task": shown.task,
        "reason": shown.reason,
        "attempt": shown.attempt,
        "died": shown.died,
        "exception": str(shown.failure),
        "traceback": shown.failure.traceback,
        "args": args,
        "kwargs": kwargs,
    }


def _in_full(letter: DeadLetter) -> dict[str, object]:
    """To find a letter again takes RabbitMQ a whole pass, so a search brings all of a small one."""
    shown = letter.redacted()
    row = _row(shown) | {"is_whole": shown.has_body, "message": None}
    if shown.has_body and (failed := message.decode_or_none(shown.body)):
        original = message.decode(letter.body)
        row["message"] = {
            "args": _as_text(failed.args),
            "kwargs": _as_text(failed.kwargs),
            "enqueued": failed.sent or None,
            "earlier": failed.earlier,
            "in_workflow": bool(original.workflow or original.flows or original.journal),
        }
    return row


def _as_text(encoded: Raw) -> str:
    """As text, since a browser would round a long integer."""
    try:
        return repr(read_plain(encoded, codecs=False))
    except (ValueError, RecursionError):
        return bytes(encoded).decode(errors="replace")
