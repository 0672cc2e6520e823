"""aqworker as an installed app of a Django project. `app` is the project's `App`.

Django imports this package before any app is loaded, and a project may do so before it has
settings. So nothing is read until it is needed.
"""

from typing import TYPE_CHECKING

from aqworker.app import App
from aqworker.config.plugins import require_extra

require_extra("django", __name__, "django")

__all__ = ["app"]

if TYPE_CHECKING:
    app: App
else:

    def __getattr__(name):
        if name != "app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from aqworker.integrations.django.project import project_app

        return project_app()


def __aqworker_app__(*, runs_tasks: bool) -> App:
    """Answer `aqworker -A aqworker.integrations.django`."""
    from aqworker.integrations.django.command_line import load_app

    return load_app(runs_tasks=runs_tasks)
