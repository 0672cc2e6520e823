"""Work that recurs: declared in the app's code, or saved in its store at run time."""

from aqworker.schedules.api import Schedules
from aqworker.schedules.schedule import SavedSchedule, Schedule

__all__ = ["SavedSchedule", "Schedule", "Schedules"]
