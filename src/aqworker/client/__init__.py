"""The sending side: an app's connections, and how messages and records pass over them."""

from aqworker.client.sessions import Client, Session

__all__ = ["Client", "Session"]
