"""`options(transaction=...)`: a module for each library, imported when its object is given."""

import importlib
import sys

from aqworker.client.transactions.adapter import unsupported
from aqworker.drivers.transaction import Transaction

_LIBRARIES = ("asyncpg", "django", "psycopg", "psycopg2", "sqlalchemy")


def adapt(value: object) -> Transaction:
    """Read the option, with no I/O. A ValueError says what to pass instead."""
    if isinstance(value, Transaction):
        return value
    # A subclass may come from anywhere, and a tracer's proxy tells what it wraps in `__class__`.
    packages = [base.__module__.partition(".")[0] for base in value.__class__.__mro__]
    if isinstance(value, str) and "django.db" in sys.modules:
        packages = ["django"]
    for package in packages:
        if package in _LIBRARIES:
            adapted: Transaction = importlib.import_module(f"{__name__}.{package}").adapt(value)
            return adapted
    raise unsupported(
        value,
        "Pass the session or connection that your transaction is on. It can be SQLAlchemy's, "
        "Django's, asyncpg's, psycopg's or psycopg2's, and must lead to PostgreSQL",
    )
