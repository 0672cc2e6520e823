"""Which jobs seem to run although no worker has them."""

from collections import OrderedDict

from aqworker.monitor.workers import Workers

_POLLS_TO_LOSE = 2
_MAX_SUSPECTS = 20_000


class Holders:
    """It counts polls and compares no clocks, as a worker's clock may differ from the monitor's."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._polls = 0
        self._held: set[str] = set()
        self._silent: set[str] = set()
        self._has_unnamed = False
        self._missed_since: OrderedDict[tuple[str, float | None], int] = OrderedDict()

    def update(self) -> None:
        self._polls += 1
        self._held = {id for each in self._workers.overviews.values() for id in each["held"]}
        nodes = self._workers.nodes()
        silent = [node for node in nodes if node.is_alive and not node.answers]
        self._silent = {node.name for node in silent}
        self._has_unnamed = any(node.id is None for node in silent)

    def is_lost(self, id: str, worker: str | None, run: float | None) -> bool:
        """`run` tells a job's runs apart. The first poll to miss it may be older than the run."""
        if id in self._held or worker in self._silent or self._has_unnamed:
            self._missed_since.pop((id, run), None)
            return False
        first = self._missed_since.setdefault((id, run), self._polls)
        if len(self._missed_since) > _MAX_SUSPECTS:
            self._missed_since.popitem(last=False)
        return self._polls - first >= _POLLS_TO_LOSE
