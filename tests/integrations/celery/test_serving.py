"""The commands of docs/celery-serving.md."""

import signal

import pytest

from tests.support import processes
from tests.support.celery_queues import until_depth
from tests.support.celery_tools import ask_one
from tests.support.examples import as_program, commands_in

PAGE = (processes.ROOT / "docs/celery-serving.md").read_text()

CELERY = """
from kombu import Queue
from tests.support.celery_apps import celery_from_environment

app = celery_from_environment()
app.conf.task_queues = [Queue(name, routing_key=name) for name in ("celery", "emails")]
"""


@pytest.mark.libraries
@pytest.mark.on("redis")
async def test_a_worker_takes_all_the_apps_queues_or_the_one_that_is_named(site, tmp_path):
    (tmp_path / "proj").mkdir()
    (tmp_path / "proj/celery.py").write_text(CELERY)
    (tmp_path / "tasks.py").write_text("from tests.support.celery_sample import app")
    take_all, take_emails = commands_in(PAGE)

    for command, queues in (take_all, ["celery", "emails"]), (take_emails, ["emails"]):
        sent = {queue: await site.send("add", 1, 2, queue=queue) for queue in ("celery", "emails")}
        worker = site.start(*as_program(command), env=site.environment())
        await worker.logs("\nready\n")
        assert [await site.get(sent[queue]) for queue in queues] == [3] * len(queues)
        assert [queue["name"] for queue in await ask_one(site, "active_queues")] == queues
        worker.signal(signal.SIGTERM)
        assert await worker.exit_status() == 0
    await until_depth(site, 1, "celery")
