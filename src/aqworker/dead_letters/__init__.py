"""The tasks that could not run, or failed for the last time."""

from aqworker.dead_letters.api import DeadLetters
from aqworker.dead_letters.letter import DeadLetter

__all__ = ["DeadLetter", "DeadLetters"]
