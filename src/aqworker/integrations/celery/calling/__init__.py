"""Calling tasks that are still on Celery, and awaiting their results.

`client` and `handles` are what an application sees. Behind them, `session` holds one process's
two threads: one sends, through `canvas` and `publisher`, and the other reads results for `polling`.
"""
