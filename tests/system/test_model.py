"""Features crossed at random. `python -m benchmarks.model` runs many more seeds."""

import pytest

from tests.support.model.generate import scenario
from tests.support.model.play import play

pytestmark = pytest.mark.timeout(400)  # `play` gives up sooner on a hang, and then shows the steps


@pytest.mark.slow
async def test_jobs_run_and_end_as_the_model_allows(tmp_path):
    await play(scenario(180), tmp_path)  # which has every feature but the pool


@pytest.mark.faults
@pytest.mark.parametrize("kills", [False, True], ids=["stopped", "killed"])
@pytest.mark.parametrize("seed", [314, 186])
async def test_the_model_holds_in_longer_scenarios(seed, kills, tmp_path):
    await play(scenario(seed, kills=kills), tmp_path)
