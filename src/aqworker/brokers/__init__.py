"""Broker drivers: bytes in, bytes out, with no knowledge of tasks."""
