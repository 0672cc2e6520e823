"""The project's one app: the App that AQWORKER names, or else one that is made here."""

import copy
import pkgutil
import threading
from collections.abc import Callable
from dataclasses import dataclass

from django.conf import settings

from aqworker.app import App
from aqworker.config import environment
from aqworker.config.project import Project
from aqworker.config.settings import Settings
from aqworker.errors import ImproperlyConfigured
from aqworker.integrations.django import options
from aqworker.integrations.django.conf import AUTODISCOVER, Overlay
from aqworker.integrations.django.connections import scope_for


@dataclass(frozen=True)
class Adopted:
    app: App
    overlay: Overlay


adopted: Adopted | None = None
_lock = threading.Lock()


def project_app() -> App:
    """Return the app, which is the same object for as long as the process lives."""
    global adopted
    if adopted is None:
        # To ask for settings that are not there yet would import them, perhaps from within.
        reference = options.named_app() if settings.configured else None
        named = _import_app(reference) if reference else None
        with _lock:
            adopted = adopted or (_adopt_named(named) if named else _adopt_new())
    return adopted.app


def adopt_named_app() -> None:
    """Adopt the App that AQWORKER names now, since the project may never ask for it here."""
    if (reference := options.named_app()) and project_app() is not _import_app(reference):
        raise ImproperlyConfigured(
            f"AQWORKER['APP'] names {reference}, but `app` was imported from {__package__} before "
            f"Django had its settings, and is another App. Import it from {reference} there"
        )


def on_setting_changed(setting: str, **_: object) -> None:
    if setting == "AQWORKER" and adopted:
        adopted.overlay.refresh()


def _adopt_named(app: App) -> Adopted:
    own = copy.copy(app.conf)
    return _adopt(app, lambda: own)


def _adopt_new() -> Adopted:
    def from_variables() -> Settings:
        """Read the environment late, because settings.py may load an env file."""
        app._variables = set(environment.settings())
        return Settings.load({}, Project(tasks=app.tasks))

    app = App("django")
    return _adopt(app, from_variables)


def _adopt(app: App, base: Callable[[], Settings]) -> Adopted:
    app.middleware.scope = scope_for
    app._lazy_modules = (AUTODISCOVER,)
    return Adopted(app, Overlay(app.conf, base))


def _import_app(reference: str) -> App:
    """Accept `shop.queue:app`, `shop.queue.app`, and `shop.queue` as -A does."""
    try:
        found = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise ImproperlyConfigured(f"AQWORKER['APP'] names {reference}, but: {error}") from error
    if not isinstance(app := getattr(found, "app", found), App):
        raise ImproperlyConfigured(
            f"AQWORKER['APP'] must name an App, and {reference} is a {type(found).__name__}"
        )
    return app
