"""Loading the project's app for a command, with any failure told in one line."""

import os

from django.conf import ENVIRONMENT_VARIABLE, settings
from django.core.management import BaseCommand, CommandError
from django.db import connections

from aqworker.app import App
from aqworker.cli.app_source import import_user_module, in_one_line
from aqworker.cli.output import warn
from aqworker.errors import ImproperlyConfigured
from aqworker.integrations.django import startup
from aqworker.integrations.django.project import project_app

SKIP_CHECKS = "_AQWORKER_SKIP_DJANGO_CHECKS"


def load_app(*, runs_tasks: bool) -> App:
    module = os.environ.get(ENVIRONMENT_VARIABLE, "")
    if not (module or settings.configured):
        raise ImproperlyConfigured(f"set {ENVIRONMENT_VARIABLE}, or use `manage.py aqworker`")
    with in_one_line(f"cannot set Django up with {module!r}", module):
        startup.set_up()
    app = project_app()
    vars(app.conf)  # read now, or a mistake would be blamed on the first module that uses the app
    for each in startup.task_modules():
        import_user_module(each)
    if not app.tasks and (other := next((each for each in App.instances if each.tasks), None)):
        warn(
            f"Warning: the tasks belong to the App {other.name!r}, which is not used here. "
            'Name it in the settings, as in AQWORKER = {"APP": "shop.queue:app"}'
        )
    if runs_tasks:
        startup.show_djangos_errors()
    if runs_tasks and SKIP_CHECKS not in os.environ:
        with in_one_line("cannot run Django's system checks", module):
            _check()
    connections.close_all()  # what an import or a check has opened would stay open for good
    return app


def _check() -> None:
    """Print the warnings, and raise for the errors."""
    try:
        BaseCommand().check()
    except CommandError as error:
        raise ImproperlyConfigured(str(error).strip()) from None
