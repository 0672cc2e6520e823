import pytest

from tests.support.django_project import Project
from tests.support.examples import Examples
from tests.support.processes import ROOT

pytestmark = pytest.mark.libraries


async def test_the_pages_examples_run(tmp_path):
    project = Project(tmp_path)
    examples = Examples((ROOT / "docs/django-tasks.md").read_text(), tmp_path)
    assert examples.start == ["python", "manage.py", "aqworker", "run"]
    async with project.worker():
        await project.script(examples.script)
    assert "Ran 1 test" in (await project.manage("test", "orders")).stderr
