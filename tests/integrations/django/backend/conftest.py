"""Django can be set up only once in a process, so each test runs scripts in a project."""

import sys

import pytest

from tests.support.django_tasks import TasksProject

# Django 6 needs Python 3.12. `make test-newest` runs these, and CI may skip nothing.
collect_ignore_glob = ["test_without_*"] if sys.version_info >= (3, 12) else ["test_tasks_*"]


@pytest.fixture
def project(tmp_path, conf):
    return TasksProject(tmp_path, conf)
