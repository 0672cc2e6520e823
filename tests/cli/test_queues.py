"""`aqworker queues` and `aqworker purge`."""

import json

from tests.support.marks import WITH_AND_WITHOUT_STORE
from tests.support.processes import SAMPLE


@WITH_AND_WITHOUT_STORE
async def test_queues_and_purge(cli, sample, kind):
    await sample.app.enqueue_many(
        [sample.add.call(1, 2), sample.square.call(3), sample.mail.call()]
    )
    blank = [] if kind == "amqp" else ["0", "0"]
    heading, empty = (["outbox", "outbox", "age"], ["0"]) if kind == "postgres" else ([], [])
    assert [line.split() for line in (await cli("queues", "-A", SAMPLE)).stdout.splitlines()] == [
        ["queue", "ready", "unacked", "delayed", "dead", *heading],
        ["default", "2", *blank, "0", *empty],
        ["mail", "1", *blank, "0", *empty],
    ]
    await cli("purge", stdin="n\n", status=1)
    assert (
        "Purged 1 task from mail."
        in (await cli("-A", SAMPLE, "purge", "-X", "default", "-f")).stdout
    )
    stats = json.loads((await cli("queues", "-Q", "mail, default", "--json")).stdout)
    assert (stats["mail"]["ready"], stats["default"]["ready"]) == (0, 2)
    assert "Purged 2 tasks" in (await cli("purge", "-Q", "default", stdin="y\n")).stdout
