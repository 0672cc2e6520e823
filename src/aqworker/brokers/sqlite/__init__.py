"""The embedded driver: one SQLite file, shared by the processes of one host."""

from aqworker.brokers.sqlite.broker import SqliteBroker

__all__ = ["SqliteBroker"]
