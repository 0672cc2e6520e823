"""The installed app."""

import sys

from django.apps import AppConfig
from django.core import checks
from django.core.signals import setting_changed
from django.db.backends.signals import connection_created

from aqworker.integrations.django import connections, project, startup, test_databases
from aqworker.integrations.django.checks import check_settings


class AqworkerConfig(AppConfig):
    name = "aqworker.integrations.django"
    label = "aqworker"
    verbose_name = "aqworker"

    def ready(self) -> None:
        checks.register(check_settings, "aqworker")
        setting_changed.connect(project.on_setting_changed)
        test_databases.note_real_names()
        connection_created.connect(test_databases.on_connection)
        connection_created.connect(connections.on_connection)
        # `manage.py aqworker` prepares the app later, to report a mistake without a traceback.
        if sys.argv[1:2] != ["aqworker"]:
            startup.prepare_app()
