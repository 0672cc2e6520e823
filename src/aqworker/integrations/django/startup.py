"""Getting a process ready to run the project's tasks."""

import importlib
import logging

import django
from django.apps import apps
from django.conf import settings
from django.utils.log import RequireDebugTrue
from django.utils.module_loading import module_has_submodule

from aqworker.errors import ImproperlyConfigured
from aqworker.integrations.django import project, test_databases


def set_up() -> None:
    """Set Django up only once, because a second time would undo the worker's logging."""
    if not (apps.ready or apps.loading):
        test_databases.use_inherited_names()
        django.setup()
        show_djangos_errors()
    if not apps.is_installed(package := str(__package__)):
        raise ImproperlyConfigured(f"add {package!r} to Django's INSTALLED_APPS")
    prepare_app()


def show_djangos_errors() -> None:
    """Remove Django's DEBUG-only handler, which would hide errors from the worker's own log."""
    logger = logging.getLogger("django")
    for handler in [] if settings.DEBUG else list(logger.handlers):
        if any(isinstance(each, RequireDebugTrue) for each in handler.filters):
            logger.removeHandler(handler)


def task_modules() -> list[str]:
    configs = apps.get_app_configs()
    return [f"{each.name}.tasks" for each in configs if module_has_submodule(each.module, "tasks")]


def prepare_app() -> None:
    project.adopt_named_app()
    if django.VERSION >= (6, 0):  # a backend of `django.tasks` declares its queues when it is made
        importlib.import_module("django.tasks").task_backends.all()
