"""The backend for `django.tasks`. Each Django task becomes a task of the project's app."""

import django

from aqworker.errors import ImproperlyConfigured

if django.VERSION < (6, 0):
    raise ImproperlyConfigured(
        f"django.tasks came with Django 6.0, and this is Django {django.get_version()}. Upgrade "
        "it, which needs Python 3.12 or later, or declare tasks with aqworker's own @app.task"
    )

from aqworker.integrations.django.backend.backend import AqworkerBackend

__all__ = ["AqworkerBackend"]
