"""Records, claims and limits in PostgreSQL tables."""
