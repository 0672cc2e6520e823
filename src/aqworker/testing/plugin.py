"""The fixtures, which pytest finds by itself once aqworker is installed."""

from collections.abc import Iterator

import pytest

from aqworker.app import App
from aqworker.testing.harness import Harness


@pytest.fixture
def aqworker_app() -> App:
    """The app under test: the only one that has tasks. Override this fixture to choose another."""
    apps = [app for app in App.instances if app.tasks]
    if len(apps) != 1:
        pytest.fail(
            f"{len(apps)} apps with tasks have been imported. "
            "Define the fixture aqworker_app, and return yours from it",
            pytrace=False,
        )
    return apps[0]


@pytest.fixture
def harness(aqworker_app: App) -> Iterator[Harness]:
    """The app on a private queue, with no server. See `aqworker.testing.Harness`."""
    with Harness(aqworker_app) as harness:
        yield harness
