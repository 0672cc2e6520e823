"""The tables and functions in the schema `aqworker`, and how they are installed."""
