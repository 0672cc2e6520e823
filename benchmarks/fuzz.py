"""A long run of the fuzzing that the tests do briefly: python -m benchmarks.fuzz [ROUNDS [SEED]]"""

import asyncio
import logging
import random
import sys
import tempfile

from aqworker import App
from tests.support import fuzzing
from tests.support.fuzzing import dashboard


async def fuzz_dashboard(requests):
    with tempfile.TemporaryDirectory() as folder:
        async with App("fuzz", broker=f"sqlite:///{folder}/queue.db") as app:
            await dashboard.fuzz(app, random.Random(seed), requests)
    print(f"dashboard: {requests:,} requests, no fault")


rounds, seed = map(int, [*sys.argv[1:], *["1000000", "2"][len(sys.argv) - 1 :]])
logging.getLogger("aqworker").setLevel("CRITICAL")
for check, corpus in fuzzing.seeds().items():
    slowest = fuzzing.fuzz(check, corpus, random.Random(seed), rounds)
    print(f"{check.__name__}: {rounds:,} inputs, no fault. The slowest took {slowest:.3f} s")
asyncio.run(fuzz_dashboard(rounds // 20))
