"""Batch tasks in the worker: gathering items, running them together, and finding the bad ones.

An item is an ordinary run that gets no slot of its own. Its batch is a run too, which takes the
slot and goes to an executor. Each item then ends in its own outcome, and is settled like any job.
Nothing here runs for any other task.
"""
