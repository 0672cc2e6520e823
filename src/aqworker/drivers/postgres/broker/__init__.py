"""Queues, dead letters and broadcasts in PostgreSQL tables."""
