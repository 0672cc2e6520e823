"""Writes that only operators read, such as history. No job may wait or fail for one of them."""

import functools
import logging
from collections.abc import Awaitable

from aqworker.errors import AqworkerError, BrokerUnavailable, ServerRefused

logger = logging.getLogger("aqworker")


async def unless_refused(writing: Awaitable[object]) -> None:
    """Log a refusal and go on. An outage is raised, since the job's own writes must wait too."""
    try:
        await writing
    except AqworkerError as error:
        if isinstance(error, BrokerUnavailable) and not isinstance(error, ServerRefused):
            raise
        _warn_once(str(error))


@functools.lru_cache(maxsize=100)
def _warn_once(refusal: str) -> None:
    logger.warning("the history of jobs is incomplete, as the store refused a write: %s", refusal)
