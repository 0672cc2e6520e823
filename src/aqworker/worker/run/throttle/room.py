"""How much of a worker's prefetch the throttled runs of all its tasks may take up."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from aqworker.worker.run.loaded_tasks import LoadedTasks
from aqworker.worker.run.runs import Run, RunQueue
from aqworker.worker.run.slots import Slots
from aqworker.worker.run.throttle.throttle import Throttle


@dataclass(frozen=True)
class ThrottleRoom:
    """They have the places that the slots do not need, and half of the bytes."""

    throttles: Mapping[str, Throttle]
    tasks: LoadedTasks
    slots: Mapping[str, Slots]
    slots_for: Callable[[Run], Slots]
    batch_parts: Container[Run]

    def has_space(self, run: Run, is_near: bool) -> bool:
        if self.must_stay(run):
            return True
        if not (is_near or self._has_spare_place(run)):
            return False
        size = sum(each.reservation.size for runs in self._rivals(run) for each in runs)
        return size + run.reservation.size <= run.reservation.window.consumer.budget.size / 2

    def make_space(self, run: Run) -> None:
        if not self._has_spare_place(run):
            reservation = run.reservation
            reservation.window.discount(reservation)
            reservation.window.consumer.set_aside(reservation.delivery)

    def must_stay(self, run: Run) -> bool:
        """In the broker, the parts of a failed batch would come together again."""
        return run in self.batch_parts

    def resume(self, run: Run) -> None:
        self.slots_for(run).offer_first_of_priority(run)

    def awaits_slot(self, run: Run) -> bool:
        return run in self.slots_for(run).queued

    def _has_spare_place(self, run: Run) -> bool:
        spare = run.reservation.window.size - self.slots[run.spec.track].size
        return sum(map(len, self._rivals(run))) < spare

    def _rivals(self, run: Run) -> list[RunQueue]:
        return [
            throttle.queued
            for name, throttle in self.throttles.items()
            if self.tasks[name].spec.track == run.spec.track
        ]
