"""A document pipeline that is one durable task. See README.md."""
