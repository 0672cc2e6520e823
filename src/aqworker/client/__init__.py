"""The sending side: an app's connections, and how messages and records pass over them."""

from aqworker.client.client import Client

__all__ = ["Client"]
