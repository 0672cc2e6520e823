"""Importing this module sets Django up, and imports the `tasks` of each installed app.

It comes first in the app's setting `imports`. That is how a worker finds the tasks, and how a
pool process, which is a fresh interpreter, gets Django before it imports any model.
"""

import importlib

from aqworker.integrations.django import startup

startup.set_up()
for _module in startup.task_modules():
    importlib.import_module(_module)
