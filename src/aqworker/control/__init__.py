"""Remote control: request and reply over the broker's broadcast channel."""

from aqworker.control.api import Control, Inspect

__all__ = ["Control", "Inspect"]
