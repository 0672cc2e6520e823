"""A worker says what is wrong with an app that it could otherwise run in silence."""

import pytest

from aqworker import App, ImproperlyConfigured
from aqworker.cli.app_source import import_user_module

FLAWED = """
import os
from aqworker import App, TaskSet

app = App()
os.environ["AQWORKER_RESULT_EXPIRES"] = "1h"
forgotten = TaskSet()
forgotten.task(lambda: 0)
app.send_sync("warm_up")
"""


@pytest.mark.on("sqlite")
async def test_mistakes_at_import_are_named(cli, tmp_path):
    (tmp_path / "flawed.py").write_text(FLAWED)
    warnings = (await cli("-A", "flawed", "run", "--check")).stderr.splitlines()
    causes = ["pass it to app.include()", "RESULT_EXPIRES has no effect", "used the broker while"]
    assert all(cause in line for cause, line in zip(causes, warnings, strict=True))


async def test_a_broker_url_that_comes_too_late_does_not_mean_the_default_file(
    monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    app = App()
    monkeypatch.setenv("AQWORKER_BROKER_URL", f"sqlite:///{tmp_path}/chosen.db")
    with pytest.raises(ImproperlyConfigured, match=r"was set after App\(\).*load_dotenv"):
        await app.send("anything")
    assert not list(tmp_path.iterdir())


def test_a_failed_import_names_the_projects_line_and_not_a_librarys(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "misread.py").write_text("import json\njson.loads('')")
    with pytest.raises(ImproperlyConfigured, match=r"JSONDecodeError.*misread\.py, line 2"):
        import_user_module("misread")
