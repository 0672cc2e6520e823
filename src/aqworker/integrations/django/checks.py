"""The system check of the setting AQWORKER."""

from django.core import checks

from aqworker.errors import ImproperlyConfigured
from aqworker.integrations.django.project import project_app


def check_settings(**_: object) -> list[checks.CheckMessage]:
    try:
        project_app().conf.masked()  # which reads every setting
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="aqworker.E001")]
    return []
