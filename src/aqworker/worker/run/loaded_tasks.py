"""The tasks that a worker knows, each with the options that are in effect for it here."""

import dataclasses
import logging
from typing import Any

from aqworker.app import App
from aqworker.client import lanes
from aqworker.config import callables, names, origins
from aqworker.config.settings import Settings
from aqworker.drivers.waitlists import LimitTerms
from aqworker.errors import ImproperlyConfigured, InvalidArgument
from aqworker.flow_control.limit import terms_of
from aqworker.resources import Resource
from aqworker.task_options import TaskSpec
from aqworker.tasks import OnCutShort, Task

logger = logging.getLogger("aqworker")


@dataclasses.dataclass(slots=True, eq=False)
class LoadedTask:
    declared: Task[..., Any]
    spec: TaskSpec
    """The declaration, with the worker's defaults and any change by remote control."""
    stoppable: bool = False
    started: int = 0
    amendments: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_built_in(self) -> bool:
        """Whether aqworker itself has declared it, as a bridge does for its system's own tasks."""
        return (callables.module_of(self.declared.function) or "").startswith("aqworker.")

    def amend(self, **changes: object) -> None:
        """Change options until the worker stops, even if the task is declared anew."""
        self.amendments |= changes
        self.spec = dataclasses.replace(self.spec, **self.amendments)


class LoadedTasks(dict[str, LoadedTask]):
    def __init__(self, app: App, settings: Settings, pool_can_stop: bool) -> None:
        self.app = app
        """A reload replaces it, if that declares the app anew."""
        self.settings = settings
        self._can_stop = {"loop": True, "thread": False, "process": pool_can_stop}
        self.hidden: set[str] = set()
        """The tasks whose arguments are kept from operators, by name and by alias."""
        self.aliases: dict[str, str] = {}
        """The name that each alias stands for."""
        self.tracks: set[str] = set()
        """The tracks that have a task."""
        self.terms: dict[str, dict[str, LimitTerms]] = {}
        """For each track, the limits of the tasks that run from it, by name and by alias."""
        self.queues: set[str] = set()
        """Every queue that the worker has consumed, which decides the resources that it opens."""

    def load(self) -> None:
        """Take in the app's tasks, in place of any others of the same names."""
        known = {each.declared for each in self.values()}
        new = [task for task in self.app.tasks.values() if task not in known]
        specs = [self._resolve(task.spec) for task in new]
        for task, spec in zip(new, specs, strict=True):
            loaded = self.setdefault(task.name, LoadedTask(task, spec))
            loaded.declared, loaded.spec = task, spec
            loaded.stoppable = self._can_stop[spec.executor]
            loaded.amend()
        self.aliases = self._names_from_other_folders() | self.app._aliases
        for alias in self.aliases:
            self.pop(alias, None)  # a reload has renamed it
        self.hidden = {name for name, each in self.items() if each.declared.hides_arguments}
        self.hidden |= {alias for alias, name in self.aliases.items() if name in self.hidden}
        self.tracks = {each.spec.track for each in self.values()}
        self.terms = {track: self._terms_on(track) for track in lanes.TRACKS}
        threaded = [spec.name for spec in specs if spec.executor == "thread"]
        if threaded and (self.settings.task_time_limit or self.settings.task_soft_time_limit):
            logger.warning(
                "a thread cannot be stopped, so the time limits do not apply to %s",
                ", ".join(threaded),
            )

    def find(self, name: str) -> LoadedTask:
        if (name := self.aliases.get(name, name)) not in self:
            raise InvalidArgument(f"unknown task {name!r}.{names.suggestion(name, self)}")
        return self[name]

    def on_cut_short(self, name: str) -> OnCutShort | None:
        task = self.get(self.aliases.get(name, name))
        return task.declared._declaration.on_cut_short if task else None

    def namesake_of(self, name: str) -> str | None:
        ending = f".{name.rpartition('.')[2]}"
        return next((each for each in self if each.endswith(ending)), None)

    def check_queue(self, queue: str) -> None:
        """Raise if the app does not allow this worker to consume a queue."""
        self.app.choose_queues([queue], self.settings)

    def on_track(self, track: str) -> list[Task[..., Any]]:
        return [each.declared for each in self.values() if each.spec.track == track]

    def runs_in_worker(self, spec: TaskSpec) -> bool:
        """Whether a task runs in the worker's own process, as it does in a pool of threads."""
        return spec.executor != "process" or not self._can_stop["process"]

    def resources_in_worker(self) -> list[Resource[Any]]:
        pool_too = any(self.runs_in_worker(each.spec) for each in self.on_track(lanes.POOL))
        wanted = [each for each in self.app.resources.values() if each.is_for(self.queues)]
        return [each for each in wanted if each.in_worker or pool_too]

    def _terms_on(self, track: str) -> dict[str, LimitTerms]:
        """A job that has come on the wrong track is only sent on, so it needs no permit."""
        specs = {name: self[own].spec for name, own in self.aliases.items() if own in self}
        specs |= {name: each.spec for name, each in self.items()}
        return {
            names.slug(name): terms_of(spec.limit, spec.name)
            for name, spec in specs.items()
            if spec.limit and track in (spec.track, lanes.SUSPECT)
        }

    def _names_from_other_folders(self) -> dict[str, str]:
        """`python shop/jobs.py` sends `shop.jobs.hello`, also to `-A jobs` run inside shop."""
        aliases = {
            f"{module}.{task.function.__name__}": name
            for name, task in self.app.tasks.items()
            if name == callables.default_name(task.function)
            for module in origins.other_names(task.function.__module__)
        }
        return {alias: name for alias, name in aliases.items() if alias not in self.app.tasks}

    def _resolve(self, spec: TaskSpec) -> TaskSpec:
        settings = self.settings
        changes: dict[str, Any] = {
            "acks_late": settings.task_acks_late if spec.acks_late is None else spec.acks_late,
            "rate_limit": None if settings.worker_disable_rate_limits else spec.rate_limit,
        }
        if spec.batch:  # its items may have to run again
            changes["acks_late"] = True
        if spec.executor != "thread":
            changes["time_limit"] = spec.time_limit or settings.task_time_limit
            changes["soft_time_limit"] = spec.soft_time_limit or settings.task_soft_time_limit
        spec = dataclasses.replace(spec, **changes)
        if (spec.time_limit or spec.soft_time_limit) and not self._can_stop[spec.executor]:
            raise ImproperlyConfigured(
                f"{spec.name} has a time limit, and the {settings.worker_pool} pool cannot stop a "
                "task. Use the processes pool, or remove the limit"
            )
        return spec
