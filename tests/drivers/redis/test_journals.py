"""What journals must do on Redis, beyond the contract of every store."""

import pytest

from aqworker import AqworkerError, Settings
from aqworker.drivers.backend import Backend
from aqworker.drivers.journals import (
    EncodedEntry,
    JournalWriter,
    Ownership,
    PostResult,
    PostTerms,
    Suspension,
)
from tests.support.waiting import until

RUN = JournalWriter("job", 0, 0, "run")
SIGNAL = PostTerms(60, 99, 999)


@pytest.fixture
def server(own_redis):
    return own_redis()


@pytest.fixture
async def store(server):
    backend = Backend(Settings(broker_url=server.url))
    yield backend.store
    await backend.close()


async def test_a_full_redis_lets_a_durable_job_go_on_but_takes_no_signal(server, store):
    journals = store.journals
    server.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(AqworkerError, match="maxmemory"):
        await journals.post("job", EncodedEntry("signal", b""), SIGNAL, 60)
    assert server.call("KEYS", "*") == []

    await journals.open("job", RUN, 60, create=True)
    await journals.append("job", RUN, [EncodedEntry("step", b"entry")])
    await journals.emit("job", RUN, 0, [b"item"])
    posted = await journals.post("job", EncodedEntry("child", b""), SIGNAL._replace(ttl=None), 60)
    assert posted == (PostResult.STORED, None)
    suspension = Suspension("default", b"next", 60, ["tag"])
    assert await journals.suspend("job", RUN, 2, suspension, 60) is Ownership.HELD
    await store.prolong(60, [], ["fan-in"])
    await journals.wake(["tag"])
    await journals.dismiss((await journals.take_due(60))[0])
    await journals.end("job", "job", 60, keep_entries=False)
    await journals.forget_items("job", "job")

    left = {key: server.call("TTL", key) > 0 for key in server.call("KEYS", "*")}
    assert left == {"aq:journals:{all}:journal:job": True, "aq:join:fan-in": True}


async def test_a_long_journal_is_freed_in_the_background(server, store):
    await store.journals.open("job", RUN, 60, create=True)
    await store.journals.append("job", RUN, [EncodedEntry(str(n), bytes(100)) for n in range(200)])
    await store.journals.end("job", "job", 60, keep_entries=False)
    assert await until(lambda: server.call("INFO", "memory")["lazyfreed_objects"]) == 1
