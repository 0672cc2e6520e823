"""aqworker beside its peers."""
