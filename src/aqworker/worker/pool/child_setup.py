"""How a worker describes its app to a new child, and how the child loads that app."""

import dataclasses
import importlib
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from aqworker.app import App
from aqworker.config.credentials import Credentials
from aqworker.config.origins import importable_name
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.errors import ImproperlyConfigured
from aqworker.formats.message import encode
from aqworker.formats.records import clip
from aqworker.middleware import Stack
from aqworker.registry import Registry, TaskSet
from aqworker.resources import Resource
from aqworker.runtime import nesting
from aqworker.tasks import Task
from aqworker.worker.pool.protocol import Setup
from aqworker.worker.pool.world import World


def setup_for(
    app: App,
    tasks: Sequence[Task[..., Any]],
    resources: Sequence[Resource[Any]],
    settings: Settings,
    middleware: Stack,
) -> bytes:
    """Return the first request for a child that is to run these tasks."""
    declared: list[Task[..., Any] | Resource[Any]] = [*tasks, *resources]
    modules = [*settings.imports, *(module for each in declared for module in each.modules)]
    script = None
    if "__main__" in modules and sys.modules["__main__"].__spec__ is None:
        script = getattr(sys.modules["__main__"], "__file__", None)
        if script is None or script == "<stdin>":
            raise ImproperlyConfigured(
                "a pool process cannot import tasks that were typed in. "
                "Move them to a module, or give them executor='thread'"
            )
    values = dataclasses.asdict(settings)
    values["broker_url"] = settings.broker_url or str(settings.broker)
    if settings.redis_address_remap:
        module, colon, function = settings.redis_address_remap.partition(":")
        values["redis_address_remap"] = f"{importable_name(module)}{colon}{function}"
    providers = {name: each for name, each in values.items() if isinstance(each, Credentials)}
    setup = Setup(
        app=app.name,
        factory=app._factory,
        world=World.of_this_process(),
        middleware=middleware.names(),
        tasks=[task.name for task in tasks],
        resources=[each.name for each in resources],
        modules=list(dict.fromkeys(map(importable_name, modules))),
        main=importable_name("__main__") if "__main__" in modules else None,
        script=script,
        settings=values | {name: each.reference for name, each in providers.items()},
        own_providers=[name for name, each in providers.items() if each.reference is None],
    )
    return encode(setup)


def load_app(setup: Setup) -> App:
    """Import the worker's modules in a child, and return their app with the worker's settings."""
    nesting.prepare_for_nest_asyncio()
    with setup.world.around_imports():
        if setup.main is not None:
            _import_main(setup.main, setup.script)
        for module in setup.modules:
            importlib.import_module(module)
        app = _find_app(setup)
        if set(setup.tasks).difference(app.tasks):
            app._search_for_tasks()
    for name in setup.tasks:
        if name not in app.tasks:
            raise ImproperlyConfigured(
                f"a pool process cannot import the task {name}. Declare it at the top level of a "
                "module, outside any function or __main__ guard, or give it executor='thread'"
            )
    for name in set(setup.middleware).difference(app.middleware.names()):
        raise ImproperlyConfigured(
            f"a pool process lacks the middleware {name}. Add it at the top level of the module "
            "that declares the app, or of one in the setting imports"
        )
    providers = {name: getattr(app.conf, name) or _no_provider for name in setup.own_providers}
    app.conf.update(**setup.settings | providers)
    app.middleware.follow(app.conf)
    return app


def _find_app(setup: Setup) -> App:
    """A function may have made the worker's app and included its sets. Importing does neither."""

    def declared(registry: Registry) -> set[str]:
        return {*registry.tasks, *(each.name for each in registry.resources.values())}

    wanted = {*setup.tasks, *setup.resources}
    if setup.factory:
        app = App._from_factory(setup.factory)
    else:
        candidates = [app for app in App.instances if app.name == setup.app] or [App(setup.app)]
        app = min(candidates, key=lambda app: len(wanted - declared(app)))
    for task_set in list(TaskSet.instances):
        if declared(task_set) & (wanted - declared(app)):
            app.include(task_set)
    return app


def _no_provider() -> NoReturn:
    """Only a task that uses the broker or the store needs a login, so only that one fails."""
    raise ImproperlyConfigured(
        "a pool process lacks the worker's credential provider. Set it at the top level of the "
        "module that declares the app, or give it as module:name"
    )


def _import_main(name: str, script: str | None) -> None:
    """Import the worker's main module under its real name, so that its guarded part is skipped."""
    Backend.forbidden = (
        f"each pool process imports {script or name}, which starts its work when it is imported. "
        'Put that part under `if __name__ == "__main__":`'
    )
    try:
        if script is None:
            importlib.import_module(name)
        else:
            loader = importlib.machinery.SourceFileLoader(name, script)
            spec = importlib.util.spec_from_file_location(name, script, loader=loader)
            assert spec is not None
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            loader.exec_module(module)
    finally:
        Backend.forbidden = None


def explain_failed_start(error: BaseException) -> bytes:
    """Return the reply with which a child says why it cannot start."""
    if isinstance(error, ImproperlyConfigured):
        return clip(str(error)).encode()
    cause = "".join(traceback.format_exception_only(error)).strip()
    return clip(f"a pool process cannot import the tasks' modules: {cause}").encode()
