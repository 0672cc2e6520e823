import sys

import pytest

from tests.support import processes

pytestmark = pytest.mark.libraries


async def test_importing_the_backend_says_which_django_it_needs(tmp_path):
    code = "import aqworker.integrations.django.backend"
    done = await processes.run(sys.executable, "-c", code, cwd=tmp_path)
    assert "django.tasks came with Django 6.0, and this is Django 5.2" in done.stderr
