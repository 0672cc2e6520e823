"""A long run of the fuzzing that the tests do briefly: python -m benchmarks.fuzz [ROUNDS [SEED]]"""

import random
import sys

from tests.support import fuzzing

rounds, seed = map(int, [*sys.argv[1:], *["1000000", "2"][len(sys.argv) - 1 :]])
for check, corpus in fuzzing.seeds().items():
    fuzzing.fuzz(check, corpus, random.Random(seed), rounds)
    print(f"{check.__name__}: {rounds:,} inputs, no fault")
