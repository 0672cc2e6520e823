"""Optional links to other frameworks. Each builds on the rest, and nothing imports it."""
