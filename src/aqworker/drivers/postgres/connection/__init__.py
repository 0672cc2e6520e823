"""Connections to PostgreSQL, directly or through a pooler."""
