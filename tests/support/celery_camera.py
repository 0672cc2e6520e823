"""A camera for `celery events`."""

from celery.events.snapshot import Polaroid


class Printer(Polaroid):
    def on_shutter(self, state):
        print(
            *state.workers, *(f"{id}={task.state}" for id, task in state.tasks.items()), flush=True
        )
