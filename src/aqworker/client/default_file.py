"""For an app with no URL: gathering its tasks into the project's one SQLite file."""

import logging

from aqworker.config import environment
from aqworker.config.settings import Settings
from aqworker.drivers.backend import Backend
from aqworker.errors import AqworkerError, ImproperlyConfigured
from aqworker.formats.message import decode_or_none

logger = logging.getLogger("aqworker")


def adopt(settings: Settings, search: bool = False) -> None:
    """Note that this app uses the project's file, and merge in any file that it used before.

    `search` looks through the whole project for files that hold this app's tasks.
    """
    if settings.broker_url is not None or Backend.forbidden:
        return
    if environment.variable("BROKER_URL"):
        raise ImproperlyConfigured(
            "AQWORKER_BROKER_URL was set after App() had read its settings. Set it earlier, "
            "for example by calling load_dotenv() before the app's module is imported"
        )
    import sqlite3

    from aqworker.drivers.sqlite.connection import merge

    def is_ours(body: bytes) -> bool:
        return (message := decode_or_none(body)) is not None and message.task in project.tasks

    project = settings._project
    project.sign()
    for path, was_ours in project.strays(search):
        try:
            if was_ours or merge.has_messages(path, is_ours):
                merge.merge(path, project.url, settings.broker_connection_timeout)
                logger.warning("moved what %s held to %s", path, project.url.address)
        except (sqlite3.Error, OSError, AqworkerError) as error:
            logger.warning(
                "cannot yet move what %s holds to %s: %s", path, project.url.address, error
            )
