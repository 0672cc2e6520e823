"""Store drivers: records by key, with no knowledge of what is in them."""
