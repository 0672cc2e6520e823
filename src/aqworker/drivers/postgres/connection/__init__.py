"""Connections to PostgreSQL, directly or through a pooler."""

from aqworker.config.plugins import require_extra

require_extra("postgres", "a PostgreSQL URL", "asyncpg")
