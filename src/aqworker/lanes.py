"""The tracks into which every logical queue is split. A queue's lane on a track is physical."""

INLINE = "inline"
"""Coroutines and thread tasks, and whatever is sent by name alone."""

POOL = "pool"
"""Tasks for the process pool. Their backlog waits here, in the way of no coroutine."""

SUSPECT = "suspect"
"""Tasks that were lost with two workers. They are taken singly: see worker/quarantine.py."""

TRACKS = (INLINE, POOL, SUSPECT)
