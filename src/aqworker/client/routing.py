"""Which queues an app has, and which of them a call goes to."""

from fnmatch import fnmatchcase

from aqworker.config.settings import Settings
from aqworker.errors import InvalidArgument


class Router:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.queues_of_tasks: list[str] = []

    def declared_queues(self, settings: Settings | None = None) -> list[str]:
        settings = settings or self.settings
        listed = [queue.name for queue in settings.task_queues]
        routed = [route.queue for route in (settings.task_routes or {}).values() if route.queue]
        queues = [settings.task_default_queue, *listed, *routed, *self.queues_of_tasks]
        return list(dict.fromkeys(queues))

    def check_queue(self, queue: str, settings: Settings | None = None) -> None:
        settings = settings or self.settings
        if not settings.task_create_missing_queues and queue not in self.declared_queues(settings):
            raise InvalidArgument(
                f"the queue {queue!r} is not in task_queues, and task_create_missing_queues is off"
            )

    def route(self, task: str, queue: str | None, priority: int | None) -> tuple[str, int]:
        """Fill in a call's queue and priority from the first route that matches its task."""
        settings = self.settings
        for pattern, route in (settings.task_routes or {}).items():
            if fnmatchcase(task, pattern):
                if priority is None and queue in (None, route.queue or queue):
                    priority = route.priority
                queue = queue or route.queue
                break
        queue = queue or settings.task_default_queue
        self.check_queue(queue)
        if priority and priority not in settings._priority_range(queue):
            raise InvalidArgument(
                f"{task}: priority {priority} needs "
                f"task_queues=[Queue({queue!r}, priorities={priority + 1})] or more"
            )
        return queue, priority or 0
