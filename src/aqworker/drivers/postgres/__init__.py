"""PostgreSQL as a broker, a store and an outbox."""
