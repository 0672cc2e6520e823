"""What the actions share."""

from aqworker.errors import AqworkerError

PATIENCE = 5.0
"""How many seconds an action waits for the workers' answers."""


class NotObeyed(AqworkerError):
    """No worker did what was asked."""
