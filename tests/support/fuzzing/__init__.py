"""What must hold for any bytes at all. Each check may raise only where the product is at fault."""

import sys
import time

from tests.support.fuzzing import celery, stored, typed
from tests.support.fuzzing.inputs import mutate
from tests.support.fuzzing.stored import SAMPLES

__all__ = ["SAMPLES", "fuzz", "mutate", "seeds"]


def seeds():
    """Return each check with inputs that are valid, to start from."""
    found = stored.seeds() | typed.seeds() | celery.seeds()
    if sys.version_info >= (3, 12):  # which Django 6 needs
        from tests.support.fuzzing import django

        found |= django.seeds()
    return found


def fuzz(check, corpus, rng, rounds):
    """Return the most CPU time that one input took."""
    slowest = 0
    for _ in range(rounds):
        data = mutate(rng.choice(corpus), rng)
        if rng.random() < 0.3:
            data = mutate(data, rng)
        began = time.process_time()
        try:
            check(data)
        except Exception as error:
            error.add_note(f"{check.__name__}({data[:1500]!r})")
            raise
        slowest = max(slowest, time.process_time() - began)
    return slowest
