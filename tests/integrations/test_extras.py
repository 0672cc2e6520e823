import sys

import pytest

from tests.support import processes


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["celery", "django"])
async def test_importing_an_integration_without_its_extra_says_what_to_install(extra, tmp_path):
    script = f"import sys; sys.modules[{extra!r}] = None; import aqworker.integrations.{extra}"
    done = await processes.run(sys.executable, "-c", script, cwd=tmp_path)
    assert done.stderr.endswith(f"pip install '.[{extra}]'\n")
