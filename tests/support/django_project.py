"""A small Django project in a folder, and its manage.py as real processes."""

import contextlib
import sys
import textwrap
from urllib.parse import urlsplit

from tests.support import processes

MANAGE = """
import os, sys
from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line(sys.argv)
"""
MODELS = """
from django.db import models

class Order(models.Model):
    item = models.TextField()
    confirmed = models.BooleanField(default=False)
"""
SET_UP = """
import os, django
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
django.setup()
"""


def postgres_database(url, **more):
    """An entry of DATABASES."""
    url = urlsplit(url)
    place = {"HOST": url.hostname, "PORT": url.port, "USER": url.username, "NAME": url.path[1:]}
    return {"ENGINE": "django.db.backends.postgresql", **place, **more}


class Project:
    """The package `shop`, and the app `orders` with the model `Order` and no migrations.

    `aqworker` is the setting AQWORKER, such as the fixture `conf`. `database` is an entry of
    DATABASES, by default an SQLite file. Other keywords are further settings.
    """

    def __init__(self, folder, aqworker=None, database=None, **settings):
        self.folder = folder
        self.env = processes.environment()
        self._workers = 0
        sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(folder / "db.sqlite3")}
        settings = {
            "SECRET_KEY": "test",
            "INSTALLED_APPS": ["orders", "aqworker.integrations.django"],
            "DEFAULT_AUTO_FIELD": "django.db.models.AutoField",
            "DATABASES": {"default": database or sqlite},
            "AQWORKER": dict(aqworker or {}),
        } | settings
        self.write("manage.py", MANAGE)
        self.write("shop/__init__.py", "")
        self.write("shop/settings.py", "".join(f"{k} = {v!r}\n" for k, v in settings.items()))
        self.write("orders/__init__.py", "")
        self.write("orders/models.py", MODELS)

    def write(self, name, text, mode="w"):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.folder / name).open(mode) as file:
            file.write(textwrap.dedent(text))

    def append(self, name, text):
        self.write(name, text, "a")

    async def run(self, *command, status=0, **variables):
        done = await processes.run(*command, cwd=self.folder, env=self.env | variables)
        assert done.returncode == status, f"{command}: {done.stdout}{done.stderr}"
        return done

    async def manage(self, *arguments, status=0, **variables):
        return await self.run(sys.executable, "manage.py", *arguments, status=status, **variables)

    async def migrate(self):
        await self.manage("migrate", "--run-syncdb")

    async def script(self, code, **variables):
        """Run Python with Django set up, and return what it prints."""
        code = SET_UP + textwrap.dedent(code)
        return (await self.run(sys.executable, "-c", code, **variables)).stdout

    @contextlib.asynccontextmanager
    async def worker(self, *options, wait=True, **variables):
        """Run `manage.py aqworker run`."""
        self._workers += 1
        log = self.folder / f"worker{self._workers}.log"
        arguments = ["manage.py", "aqworker", "run", *options]
        worker = processes.WorkerProcess(arguments, log, self.env | variables, sys.executable)
        try:
            if wait:
                await worker.logs("\nready\n")
            yield worker
        finally:
            worker.kill()
