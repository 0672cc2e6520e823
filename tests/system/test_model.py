"""Features crossed at random. `python -m benchmarks.model` runs many more seeds."""

import pytest

from tests.support.model.generate import scenario
from tests.support.model.play import play

pytestmark = pytest.mark.timeout(400)  # `play` gives up sooner on a hang, and then shows the steps


@pytest.mark.slow
@pytest.mark.parametrize("seed", [314, 180, 186])
async def test_jobs_run_and_end_as_the_model_allows(seed, tmp_path):
    await play(scenario(seed), tmp_path)


@pytest.mark.faults
@pytest.mark.parametrize("seed", [314, 186])
async def test_jobs_run_and_end_as_the_model_allows_while_workers_are_killed(seed, tmp_path):
    await play(scenario(seed, kills=True), tmp_path)
