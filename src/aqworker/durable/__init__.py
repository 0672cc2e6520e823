"""Durable tasks: a job's journal, the steps and waits that replay from it, signals and streams."""
