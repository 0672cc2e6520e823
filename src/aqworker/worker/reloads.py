"""Importing an app's modules again in a running worker, and finding the app that results."""

import dataclasses
import importlib
import sys
from collections.abc import Callable, Iterable
from types import ModuleType

from aqworker.app import App
from aqworker.registry import TaskSet


def reloaded(
    app: App, modules: Iterable[str], reload: Callable[[ModuleType], object] | None
) -> App:
    """Import modules, and `reload` those that are imported already. That may make a new app."""
    importlib.invalidate_caches()
    apps, sets = set(App.instances), set(TaskSet.instances)
    for name in modules:
        if name not in sys.modules:
            importlib.import_module(name)
        elif reload:
            reload(sys.modules[name])
    made = (
        [App._from_factory(app._factory)] if app._factory and reload else set(App.instances) - apps
    )
    for new in made:
        if new.name == app.name:
            _take_over(new, app)
            app = new
    for task_set in set(TaskSet.instances) - sets - app._task_sets:
        if task_set.tasks.keys() & app.tasks.keys():  # it is a new version of one of the app's
            app.include(task_set)
    return app


def _take_over(new: App, old: App) -> None:
    """Keep the settings, and the open resources, even those that were declared in a function."""
    new.conf.update(**dataclasses.asdict(old.conf))
    new.middleware.scope = old.middleware.scope
    earlier = list(old.resources.values())
    for resource in new.resources.values():
        if namesake := next((each for each in earlier if each.name == resource.name), None):
            resource.key = namesake.key
            earlier.remove(namesake)
