"""Many seeds of the model-based test: python -m benchmarks.model FIRST COUNT [--kills]"""

import argparse
import asyncio
import logging
import shutil
import tempfile
import traceback
from pathlib import Path

from benchmarks.reporting import report, run_benchmark
from tests.support.model.generate import scenario
from tests.support.model.play import play


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=200, help="how many seeds")
    parser.add_argument("--kills", action="store_true", help="start worker processes, to kill")
    given = parser.parse_args()
    runs, failed = 0, []
    for seed in range(given.first, given.first + given.count):
        folder = Path(tempfile.mkdtemp(prefix=f"model-{seed}-"))
        logging.basicConfig(filename=folder / "log", level="INFO", force=True)
        try:
            runs += asyncio.run(play(scenario(seed, kills=given.kills), folder))
        except Exception:
            traceback.print_exc()
            failed.append(seed)
        else:
            shutil.rmtree(folder)
    text = f"{given.count:,} seeds, {runs:,} runs of tasks. Failed: {failed or 'none'}"
    yield report(text, not failed)


if __name__ == "__main__":
    run_benchmark(main)
