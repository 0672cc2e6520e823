"""Runs tasks while workers, servers and connections fail, and checks that none is lost."""
