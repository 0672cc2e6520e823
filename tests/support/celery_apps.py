"""Celery apps for a test's site. The oldest Celery imports this too, so it needs nothing else."""

import json
import os

from celery import Celery


def celery_from_environment(name="proj"):
    """Return the site's Celery app, in a process that the site has started."""
    return celery_with(
        name, json.loads(os.environ.get("CELERY_SITE", '{"broker_url": "memory://"}'))
    )


def celery_with(name, settings):
    app = Celery(name, set_as_current=False, fixups=[])
    app.conf.update(settings)
    return app
