"""What every contender's task does: tick off its number, and report when all have run."""

import os
import time
from pathlib import Path

TOTAL = int(os.environ["BENCH_TASKS"])
URL = os.environ["BENCH_URL"]
KEEP_RESULTS = os.environ["BENCH_RESULTS"] == "1"
NAME = os.environ["BENCH_NAME"]

_seen = set()
_started = None


def tick(number):
    global _started
    if _started is None:
        _started = time.perf_counter(), time.process_time()
    _seen.add(number)
    if len(_seen) == TOTAL:
        wall, cpu = time.perf_counter() - _started[0], time.process_time() - _started[1]
        report = Path(os.environ["BENCH_REPORT"])
        report.with_suffix(".part").write_text(f"{wall} {cpu}")
        report.with_suffix(".part").rename(report)
