"""The `aqworker` logger, which goes silent only if an app silences it by name."""

import logging
import sys

logger = logging.getLogger("aqworker")


class _NotDisabledInPassing(type(logger)):  # type: ignore[misc]
    """By default, `dictConfig` and `fileConfig` disable every logger that they do not name."""

    def __setattr__(self, name: str, value: object) -> None:
        in_passing = (
            name == "disabled" and sys._getframe(1).f_globals["__name__"] == "logging.config"
        )
        if not (in_passing and value):
            super().__setattr__(name, value)


_NotDisabledInPassing.__name__ = type(logger).__name__
logger.__class__ = _NotDisabledInPassing
