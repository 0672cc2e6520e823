"""`aqworker dashboard`: the monitor in a browser."""

from aqworker.monitor.web.dashboard import Dashboard
from aqworker.monitor.web.guard import Authorize, Guard

__all__ = ["Authorize", "Dashboard", "Guard"]
