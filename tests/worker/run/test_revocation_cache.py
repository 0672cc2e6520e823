import time

import pytest

from aqworker.formats import revocations
from aqworker.worker.run.revocation_cache import RevocationCache, StateFile


async def nothing():
    pass


@pytest.mark.on("sqlite")
async def test_a_revocation_heard_while_starting_joins_those_in_the_state_file(
    app, make_backend, tmp_path
):
    path = tmp_path / "state"
    path.write_bytes(revocations.encode_expiries({"old": time.time() + 600}))
    cache = RevocationCache(app.conf, make_backend().store, StateFile(path), nothing, nothing)
    cache.add({"new": 600})
    await cache.save()
    cache.add(await cache.load())
    await cache.save()
    assert StateFile(path).load().keys() == {"old", "new"}
