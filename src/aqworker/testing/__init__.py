"""Testing an app with no server: see what it enqueues, run it, and move the clock."""

from aqworker.testing.harness import Harness
from aqworker.testing.log import Enqueued

__all__ = ["Enqueued", "Harness"]
