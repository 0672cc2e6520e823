import pytest

from aqworker.monitor import delayed
from tests.support.dashboard import client_of
from tests.support.marks import WITH_AND_WITHOUT_STORE
from tests.support.waiting import until


@pytest.mark.on("redis", also=["postgres"])
async def test_a_waiting_task_is_listed_with_no_worker_and_shown_as_revoked(app, tasks):
    app.conf.task_send_sent_event = True
    async with client_of(app) as client:
        await client.get("/api/status")
        job = await tasks.greet.options(countdown=600).enqueue("later")
        await app.send("stranger", ["hunter2"], countdown=700)
        listed = (await client.get("/api/scheduled")).json()
        assert [each["args"] for each in listed] == ["('later',)", "('<hidden>',)"]

        async def states():
            return [each["state"] for each in (await client.get("/api/tasks?q=greet")).json()]

        assert await until(states) == ["PENDING"]
        revocations = [await client.post("/api/revoke", json={"id": job.id}) for _ in range(2)]
        assert [each.status_code for each in revocations] == [200, 409]
        assert await states() == ["REVOKED"]


async def listed(client, **query):
    """Follow the cursor to the end."""
    tasks, after = [], ""
    while after is not None:
        page = (await client.get("/api/delayed", params=query | {"after": after})).json()
        tasks, after = tasks + page["tasks"], page["next"]
    return tasks


@pytest.mark.on("redis", also=["sqlite", "postgres"])
async def test_a_search_reads_whole_arguments_in_slices_but_nothing_hidden(app, tasks, monkeypatch):
    monkeypatch.setattr(delayed, "SEARCH_TIME", -1)
    monkeypatch.setattr("aqworker.drivers.scans.SCAN_PAGE", 3)
    later = tasks.greet.options(countdown=600)
    await app.enqueue_many([later.call(f"order {number}") for number in range(10)])
    long = await later.options(ordered_by="k").enqueue("x" * 9000 + " Größe 4711")
    await app.send("stranger", ["größe 4711"], countdown=700)
    async with client_of(app) as client:
        assert len(await listed(client, limit=5)) == 12
        assert [each["uuid"] for each in await listed(client, q=" GRÖSSE 4711")] == [long.id]
        assert (await client.get("/api/delayed")).json()["total"] == 12
        for query in ({"after": "nonsense"}, {"q": "x" * 501}, {"queue": "x" * 201}, {"limit": 0}):
            assert (await client.get("/api/delayed", params=query)).status_code == 400


@WITH_AND_WITHOUT_STORE
async def test_a_task_reads_as_revoked_only_if_its_revocation_lasts_until_it_is_due(app, tasks):
    async def marks():
        return [(each["revoked"], bool(each["revoked_until"])) for each in await listed(client)]

    for delay in ("1h", "1d"):
        await tasks.greet.options(countdown=delay, stamps={"batch": 7}).enqueue("later")
    async with client_of(app) as client:
        await app.control.revoke_by_stamped_headers({"batch": 7})
        assert await marks() == [(True, False), (False, True)]
        last = (await listed(client))[-1]
        job = {"id": last["uuid"], "token": last["token"], "due": last["due"]}
        assert (await client.post("/api/delayed/revoke", json=job)).status_code == 200
        assert await marks() == [(True, False)] * 2
        assert [each["revoked"] for each in (await client.get("/api/scheduled")).json()] == [
            True
        ] * 2
