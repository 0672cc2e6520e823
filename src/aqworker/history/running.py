"""The jobs that workers hold and that have no record, so that only those workers can tell."""

import contextlib

from aqworker.client import Client
from aqworker.control.caller import Audience, Caller
from aqworker.drivers.history import position_of
from aqworker.formats.message import Undecodable
from aqworker.formats.records import Record, decode_record
from aqworker.history.criteria import Criteria
from aqworker.history.cursors import Bookmark
from aqworker.history.paging import Row, Snapshot

_PATIENCE = 1.0


class Workers:
    """Asks the workers, and remembers whether any has failed to answer."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._patience = _PATIENCE
        self.notes: list[str] = []

    async def holding(self, ids: list[str], whole: bool = False) -> dict[str, Record]:
        return {record.id: record for record in await self.ask(ids=ids, whole=whole)}

    async def ask(self, **arguments: object) -> list[Record]:
        to = Audience(timeout=self._patience)
        answers = await Caller.of(self._client).ask("_held_jobs", arguments, to)
        replies = [reply for reply in answers.replies.values() if isinstance(reply, list)]
        if not answers.from_everyone or len(replies) < len(answers.replies):
            self._patience = _PATIENCE / 10  # a page does not wait for the same worker again
            self.notes[:] = [
                "A worker has not said what it is running. If those jobs have no record, they "
                "are missing or read as PENDING."
            ]
        found = []
        for body in (body for reply in replies for body in reply):
            with contextlib.suppress(Undecodable):
                found.append(decode_record(body))
        return found


class Running(Snapshot):
    """For when the broker's held messages cannot be read, or lie behind a backlog."""

    name = "w"

    def __init__(
        self, mark: Bookmark, workers: Workers, criteria: Criteria, limit: int, every: bool
    ) -> None:
        """`every` asks for the jobs that have a record too."""
        super().__init__(mark)
        self._workers = workers
        self._criteria = criteria
        self._terms = {"limit": limit + 1, "every": every}

    async def _find(self) -> list[Row]:
        wanted = self._criteria
        found = await self._workers.ask(
            task=wanted.task,
            queue=wanted.queue,
            states=sorted(map(str, wanted.states)),
            search=" ".join(wanted.search.words),
            below=list(self.below),
            **self._terms,
        )
        # A worker has searched the whole arguments, but this app may know better what is hidden.
        shown = (each for each in found if not wanted.hides(each) or wanted.finds(each))
        return [Row(position_of(each), each) for each in shown if wanted.admits(each)]
