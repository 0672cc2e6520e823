"""Taking messages from Celery's queues, and handing them over to aqworker's broker as jobs.

`intake.py` is the loop. It asks `backpressure.py` how many messages the worker can start soon, and
takes them from a source (`redis_source.py`, `amqp_source.py`) through `feed.py`. `envelopes.py`,
`payloads.py` and `conversion.py` turn each into a job, and `hand_over.py` publishes that. Only then
is Celery's message acknowledged. When the worker stops, `hand_back.py` returns what it has not run.
"""

from aqworker.integrations.celery.intake.intake import Intake

__all__ = ["Intake"]
