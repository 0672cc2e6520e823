"""An app's settings that come from Django's, and keep up with them."""

import copy
import re
import threading
from collections.abc import Callable
from typing import Any, cast

from aqworker.config.settings import Settings
from aqworker.config.urls import parse_url
from aqworker.drivers.backend import Backend
from aqworker.integrations.django.database_url import DatabaseUrl
from aqworker.integrations.django.options import ProjectOptions

AUTODISCOVER = f"{__package__}.autodiscover"

_SERVER_SETTING = re.compile(r"(broker|store|outbox)_(url|credentials)|redis_.*|control_queue_.*")


class _Url:
    """A setting that may hold a `DatabaseUrl`, and reads as that database's present URL."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, conf: Settings, owner: type) -> str | None:
        url = vars(conf)[self._name]
        return None if url is None else str(url)

    def __set__(self, conf: Settings, url: object) -> None:
        conf.update(**{self._name: url})


class DjangoSettings(Settings):
    broker_url = cast(Any, _Url())
    store_url = cast(Any, _Url())
    outbox_url = cast(Any, _Url())


class Overlay:
    """Lays AQWORKER over the settings that an app has from its code and the environment."""

    def __init__(self, conf: Settings, base: Callable[[], Settings]) -> None:
        """Read nothing until `conf` is first used, which then raises if AQWORKER is wrong."""
        self._conf = conf
        self._lock = threading.Lock()
        self._applied: dict[str, object] = {}
        self._base: Settings | None = None
        self._values = vars(conf)

        def read_first(_: Settings, name: str) -> object:
            with self._lock:
                if self._base is None:
                    self._apply_first(ProjectOptions.read(), base())
            return getattr(conf, name)

        # Lazy like Django's settings. The first read swaps the class, so later reads cost nothing.
        _set_class(conf, type("Settings", (DjangoSettings,), {"__getattribute__": read_first}))

    def refresh(self) -> None:
        """Apply what has changed in AQWORKER, and leave what code has set since."""
        if self._base is None:
            return
        wanted = _lay_over(self._base, ProjectOptions.read())
        changes = {key: value for key, value in wanted.items() if value != self._applied[key]}
        if self._conf.broker in Backend.stand_in_outboxes:  # the app must not leave its harness
            changes = {k: v for k, v in changes.items() if not _SERVER_SETTING.fullmatch(k)}
        for key, value in changes.items():
            self._conf._check_not_held(key, str(value) if type(value) is DatabaseUrl else value)
        self._values.update(changes)
        self._applied |= changes

    def _apply_first(self, options: ProjectOptions, base: Settings) -> None:
        self._applied = _lay_over(base, options)
        self._values.update(self._applied)
        _set_class(self._conf, DjangoSettings)
        self._base = base


def _lay_over(base: Settings, options: ProjectOptions) -> dict[str, object]:
    conf = copy.copy(base)
    conf.update(**options.settings)
    conf.imports = (AUTODISCOVER, *conf.imports)
    values = dict(vars(conf))
    if database := options.database:  # it is the outbox, broker or store if no URL names one
        values["outbox_url"] = conf.outbox_url or database
        values["broker_url"] = conf.broker_url or database
        if conf.broker_url and not parse_url(conf.broker_url).can_store:
            values["store_url"] = conf.store_url or database
    return values


def _set_class(conf: Settings, cls: type[Settings]) -> None:
    object.__setattr__(conf, "__class__", cls)
