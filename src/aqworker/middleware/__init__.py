"""Code that runs around every enqueue and every task."""

from aqworker.middleware.base import Enqueueing, Middleware, NewJob
from aqworker.middleware.stack import Returns, Stack

__all__ = ["Enqueueing", "Middleware", "NewJob", "Returns", "Stack"]
