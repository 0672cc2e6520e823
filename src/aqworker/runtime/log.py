"""The `aqworker` logger, which goes silent only if an app silences it by name."""

import logging
import sys


def keep_enabled(logger: logging.Logger) -> logging.Logger:
    """Exempt a logger from `dictConfig` and `fileConfig`, which disable all they do not name."""
    usual = type(logger)

    def set_attribute(self: logging.Logger, name: str, value: object) -> None:
        caller = sys._getframe(1).f_globals.get("__name__")
        if not (name == "disabled" and value and caller == "logging.config"):
            usual.__setattr__(self, name, value)

    logger.__class__ = type(usual.__name__, (usual,), {"__setattr__": set_attribute})
    return logger


logger = keep_enabled(logging.getLogger("aqworker"))
