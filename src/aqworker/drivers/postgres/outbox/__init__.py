"""Jobs in the application's own transactions."""
