"""A task's `rate_limit` on one worker, which starts the task's jobs in order.

A worker has to fetch a whole backlog, or the other tasks in the queue would wait behind it. It
holds the jobs that are next, defers the others to the broker, and remembers where each stands.
"""
