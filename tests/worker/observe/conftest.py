import pytest

from tests.support.scene import Scene


@pytest.fixture
def scene(app, start_worker, tmp_path):
    return Scene(app, start_worker, tmp_path)
