"""Telling Celery's callers how their tasks have ended, and sending the next steps of a canvas.

answering.py runs on the event loop. It turns a job's record into a `StateReport`. On a thread,
storing.py or endings.py carries that out, through the installed Celery's backend and signatures.
"""

from aqworker.integrations.celery.results.answering import Results

__all__ = ["Results"]
