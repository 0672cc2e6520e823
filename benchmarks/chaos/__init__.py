"""Runs tasks while workers, servers and connections fail, and checks each promise afterwards."""
