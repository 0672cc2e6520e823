"""Celery, acknowledging late like the others."""

import tally
from celery import Celery

app = Celery(broker=tally.URL, backend=tally.URL if tally.KEEP_RESULTS else None)
app.conf.update(
    task_default_queue=tally.NAME,
    task_acks_late=True,
    worker_prefetch_multiplier=100,
    worker_enable_remote_control=False,
    broker_pool_limit=100,
    broker_transport_options={"confirm_publish": True},
)


@app.task(name="noop")
def noop(number):
    return tally.tick(number)


if __name__ == "__main__":
    tally.main_sync(noop.delay)
