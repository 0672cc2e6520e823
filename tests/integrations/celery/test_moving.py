"""docs/celery.md, carried out on a project under load, with the page's own files and commands."""

import asyncio
import collections
import contextlib
import json
import signal
import sqlite3

import pytest

from tests.support import processes
from tests.support.celery_tools import ask, until_celery_state
from tests.support.django_project import Project
from tests.support.examples import Examples, as_program, commands_in
from tests.support.waiting import until

PAGE = (processes.ROOT / "docs/celery.md").read_text()
SECTIONS = {each.partition("\n")[0]: each for each in PAGE.split("\n## ")}

MODELS = """
from django.db import models

class Run(models.Model):
    order = models.IntegerField()
    step = models.TextField()
    runner = models.TextField()
"""
WORK = """
import os
from orders.models import Run

class BankBusy(Exception):
    pass

def note(order, step):
    Run.objects.create(order=order, step=step, runner=os.environ["RUNNER"])

def price(order, item):
    note(order, item)
    return len(item) * order

def charge(order, amount):
    if order % 2 and not Run.objects.filter(order=order, step="declined").exists():
        note(order, "declined")
        raise BankBusy
    note(order, "charge")
    return amount

def send_receipt(order, amount):
    note(order, "receipt")
    return f"paid {amount}"
"""
CUSTOMERS = """
import json, pathlib, time
import django
django.setup()
from orders.checkout import check_out

orders, unfinished = [], []
while not pathlib.Path("closing-time").exists():
    unfinished = [each for each in unfinished if not each.ready()]
    if len(unfinished) < 8:  # or a slow machine would fall ever further behind
        orders.append(check_out(len(orders), ["tea", "scone"]))
        unfinished.append(orders[-1])
    time.sleep(0.3)
pathlib.Path("receipts").write_text(json.dumps([each.get(timeout=120) for each in orders]))
"""
RESTOCK = """
@app.task(name="restock", queue="celery")
async def restock():
    import os
    if not os.path.exists("delivery"):
        raise RetryLater(1)
    return os.environ["RUNNER"]
"""


class Shop:
    def __init__(self, folder, site):
        self.site = site
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(folder / "db.sqlite3")}
        database["OPTIONS"] = {"timeout": 60, "init_command": "PRAGMA synchronous = OFF"}
        self.project = project = Project(
            folder,
            database=database,
            INSTALLED_APPS=["orders"],
            CELERY_BROKER_URL=site.settings["broker_url"],
            CELERY_RESULT_BACKEND=site.settings["result_backend"],
        )
        project.write("shop/__init__.py", "from shop.celery import app as celery_app")
        project.write("orders/models.py", MODELS)
        project.write("orders/work.py", WORK)

    def follow(self, section):
        """Add a section's code to the project, and return its commands."""
        return Examples(SECTIONS[section], self.project.folder, "py").commands

    def commands(self, section, queue):
        lines = commands_in(SECTIONS[section])
        return [[word.replace("billing", queue) for word in line] for line in lines]

    def start(self, command, runner):
        env = {"RUNNER": runner, "DJANGO_SETTINGS_MODULE": "shop.settings"}
        return self.site.start(*as_program(command), env=self.project.env | env)

    async def run(self, command):
        return (await self.project.run(*as_program(command))).stdout

    def runs(self):
        with contextlib.closing(
            sqlite3.connect(self.project.folder / "db.sqlite3", timeout=60)
        ) as db:
            return db.execute('SELECT "order", step, runner FROM orders_run ORDER BY id').fetchall()

    async def until_served(self, *, billing, celery):
        """Wait until a further order has gone all the way, with each queue on this runner."""
        newest = max((order for order, _, _ in self.runs()), default=-1)
        steps = {("tea", celery), ("scone", celery), ("receipt", celery)}
        steps |= {("declined", billing), ("charge", billing)}

        async def has_been_served():
            await asyncio.sleep(0.1)  # or the reading would keep the writers out
            seen = collections.defaultdict(set)
            for order, step, runner in self.runs():
                seen[order].add((step, runner))
            return any(order > newest and each == steps for order, each in seen.items())

        await until(has_been_served, timeout=120)


async def stop(worker):
    worker.signal(signal.SIGTERM)
    assert await worker.exit_status(90) == 0, worker.log


@pytest.mark.libraries
@pytest.mark.on("redis", also=["amqp"])
@pytest.mark.timeout(600)
async def test_a_project_moves_over_queue_by_queue_and_back_and_loses_no_task(site, kind, tmp_path):
    shop, ours = Shop(tmp_path, site), {}
    [start_celery] = shop.follow("The project")
    await shop.project.migrate()
    celery = shop.start(start_celery, "celery")
    customers = shop.start(["python", "-c", CUSTOMERS], "nobody")  # which is never restarted
    await shop.until_served(billing="celery", celery="celery")

    async def move(queue):
        start_ours, take_from_celery = shop.commands("3. Move the queue", queue)
        ours[queue] = shop.start(start_ours, "aqworker")
        await ours[queue].logs("\nready\n")
        await shop.run(take_from_celery)

    shop.follow("1. Prepare")
    shop.follow("2. Port a queue's tasks")
    await move("billing")
    await shop.until_served(billing="aqworker", celery="celery")
    shop.follow("4. Repeat, and stop Celery's workers")
    shop.project.append("orders/tasks.py", RESTOCK)
    await move("celery")
    await stop(celery)
    await shop.until_served(billing="aqworker", celery="aqworker")

    # A job that aqworker cannot give back, since it goes on retrying.
    restock = await site.send("restock")
    await until_celery_state(site, restock, "RETRY")

    async def move_back(queue):
        give_to_celery, take_from_ours, _, _ = shop.commands("Moving back", queue)
        await shop.run(give_to_celery)
        await shop.run(take_from_ours)

    async def billing_is_drained():
        _, _, list_delayed, count = shop.commands("Moving back", "billing")
        if "- empty -" not in await shop.run(list_delayed):
            return False
        [counts] = json.loads(await shop.run(count)).values()
        return not any(counts[state] for state in ("ready", "unacked", "delayed", "dead"))

    only_one_queue = [word.replace("celery,billing", "celery") for word in start_celery]
    celery = shop.start([*only_one_queue, "--loglevel=INFO"], "celery")
    await celery.logs(" ready.")
    await move_back("billing")
    await until(billing_is_drained, timeout=120)
    await stop(ours["billing"])

    # The other worker is stopped too early, so one is started again to run what it leaves.
    await move_back("celery")
    await stop(ours["celery"])
    left = "celery.celery"
    if kind == "amqp":  # which does not count running jobs, and one of those may have retried
        left += ",celery.billing"
    drain, _ = shop.commands("3. Move the queue", "draining")
    drain[drain.index("-Q") + 1] = left
    (tmp_path / "delivery").touch()
    await shop.start(drain, "draining").logs("\nready\n")
    assert await site.get(restock, timeout=120) == "draining"
    await shop.until_served(billing="celery", celery="celery")
    taking = await ask(site, "active_queues", to={"destination": ["aq-draining@web1"]})
    assert taking == {"aq-draining@web1": []}

    (tmp_path / "closing-time").touch()
    assert await customers.exit_status(150) == 0, customers.log
    receipts = json.loads((tmp_path / "receipts").read_text())
    assert receipts == [f"paid {8 * order}" for order in range(len(receipts))]
    assert {(order, step) for order, step, _ in shop.runs()} == {
        (order, step)
        for order in range(len(receipts))
        for step in ["tea", "scone", *["declined"] * (order % 2), "charge", "receipt"]
    }
    on_ours = [(order, step) for order, step, runner in shop.runs() if runner != "celery"]
    assert len(on_ours) == len(set(on_ours))
