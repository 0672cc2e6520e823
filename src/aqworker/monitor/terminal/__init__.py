"""`aqworker events`: the monitor in a terminal."""

from aqworker.monitor.terminal.screen import TerminalMonitor

__all__ = ["TerminalMonitor"]
