"""`app.jobs`: finding jobs by task, state, queue, time and words.

The store lists the jobs that have records (stored.py). The rest are read where they are: in the
broker's queues (queued.py), in workers (running.py) and among dead letters (buried.py). paging.py
merges these sources by time of enqueue.
"""

from aqworker.history.api import Jobs
from aqworker.history.paging import JobPage
from aqworker.history.secrecy import Secrecy

__all__ = ["JobPage", "Jobs", "Secrecy"]
