"""Keyed jobs in the SQLite file. connection/waitlists.sql has their tables."""
