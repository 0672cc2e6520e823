"""Mistakes in an app's modules that a worker can survive, but that would otherwise go unseen."""

from collections.abc import Iterator

from aqworker.app import App
from aqworker.config import environment
from aqworker.registry import TaskSet


def find(app: App) -> Iterator[str]:
    """Describe each one. Call this once the app's modules have been imported."""
    if not app.tasks:
        yield f"the app has no tasks. {_where_tasks_are()}"
    for name, variable in environment.settings().items():
        if name not in app._variables:
            yield f"{variable} has no effect, because it was set after App(). Load it earlier"
    if app._client.has_been_used:
        yield (
            "a module used the broker while it was imported. Every worker and pool process imports "
            'it too, so put any enqueue under `if __name__ == "__main__":`'
        )


def _where_tasks_are() -> str:
    if any(each.tasks for each in App.instances):
        return "Another App has some: make one App, and import it wherever tasks are declared"
    if any(each.tasks for each in TaskSet.instances):
        return "A TaskSet has some: pass it to app.include()"
    return "Import their modules, or list them in the setting imports"
