"""Moving committed jobs from the outbox to the broker."""
