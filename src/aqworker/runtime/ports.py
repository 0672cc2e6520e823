"""Opening the port of a worker's endpoints or of the dashboard."""

import socket

from aqworker.errors import ImproperlyConfigured
from aqworker.runtime.forks import keep_from_forks


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise ImproperlyConfigured with the reason."""
    host = host.strip().strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ImproperlyConfigured(f"cannot listen on {host} port {port}: {cause}") from None
    keep_from_forks(listener.fileno())
    return listener
