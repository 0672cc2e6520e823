"""`aqworker queues`, `pause`, `resume` and `purge`."""

import json
import re

from tests.support.marks import ANY_STORE, WITH_AND_WITHOUT_STORE
from tests.support.processes import SAMPLE


@WITH_AND_WITHOUT_STORE
async def test_queues_and_purge(cli, sample, kind):
    await sample.app.enqueue_many(
        [sample.add.call(1, 2), sample.square.call(3), sample.mail.call()]
    )
    blank = [] if kind == "amqp" else ["0", "0"]
    heading, empty = (["outbox", "outbox", "age"], ["0"]) if kind == "postgres" else ([], [])
    table = re.sub(r"\d+\.\d s", "AGE", (await cli("queues", "-A", SAMPLE)).stdout)
    age = "unknown" if kind == "amqp" else "AGE"
    assert [line.split() for line in table.splitlines()] == [
        ["queue", "ready", "unacked", "delayed", "waiting", "dead", "backlog", "oldest", *heading],
        ["default", "2", *blank, "0", "0", "2", age, *empty],
        ["mail", "1", *blank, "0", "0", "1", age, *empty],
    ]
    await cli("purge", stdin="n\n", status=1)
    assert (
        "Purged 1 task from mail."
        in (await cli("-A", SAMPLE, "purge", "-X", "default", "-f")).stdout
    )
    stats = json.loads((await cli("queues", "-Q", "mail, default", "--json")).stdout)
    assert (stats["mail"]["ready"], stats["default"]["ready"]) == (0, 2)
    assert "Purged 2 tasks" in (await cli("purge", "-Q", "default", stdin="y\n")).stdout


@ANY_STORE
async def test_pause_and_resume(cli, sample):
    done = await cli("-A", SAMPLE, "pause", "mail, mial")
    assert done.stdout == "Paused mail.\nPaused mial.\n"
    (warning,) = done.stderr.splitlines()
    assert "No queue named 'mial' is known yet. Did you mean 'mail'?" in warning
    rows = [line.split() for line in (await cli("queues")).stdout.splitlines()]
    assert [row[0] for row in rows if row[-1] == "paused"] == ["mail", "mial"]
    done = await cli("resume", "mial", "default")
    assert done.stdout == "Resumed mial.\ndefault was not paused.\n"
    assert "the name of a queue" in (await cli("pause", " ", status=2)).stderr
    assert (await sample.app.queues.stats())["mail"].paused


@ANY_STORE
async def test_a_queue_with_a_comma_or_a_space_in_its_name_is_paused_as_typed(cli, sample):
    for queue in ("eu,west", "big files"):
        await sample.add.options(queue=queue).enqueue(1, 2)
    done = await cli("pause", "eu,west", "big files", '["new,one"]')
    assert done.stdout == "Paused eu,west.\nPaused big files.\nPaused new,one.\n"
    assert (await cli("resume", "new,one", "big files")).stdout.count("Resumed") == 2
    stats = await sample.app.queues.stats()
    assert [name for name, each in stats.items() if each.paused] == ["eu,west"]
