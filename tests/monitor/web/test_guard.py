"""Who may use the dashboard, and from where."""

import pytest

from aqworker import ImproperlyConfigured
from tests.support.dashboard import SHUTDOWN, client_of


@pytest.mark.on("sqlite")
@pytest.mark.parametrize(
    "options",
    [{}, {"token": None}, {"token": " "}, {"token": "a", "unauthenticated": True}],
)
def test_a_dashboard_needs_one_choice_of_authentication(app, options):
    with pytest.raises(ImproperlyConfigured, match="token"):
        app.dashboard(**options)


@pytest.mark.on("sqlite")
async def test_other_sites_can_neither_read_nor_act(app):
    async with app.worker() as worker, client_of(app) as client:
        for headers, status in [
            ({"Host": "evil.example:5555"}, 421),
            ({"Host": "localhost.evil.example"}, 421),
            ({"Origin": "http://evil.example"}, 403),
            ({"Origin": "http://localhost:3000"}, 403),
            ({"Origin": "null"}, 403),
            ({"Sec-Fetch-Site": "same-site"}, 403),
        ]:
            read = await client.get("/api/workers", headers=headers)
            acted = await client.post("/api/control", headers=headers, json=SHUTDOWN)
            assert (read.status_code, acted.status_code) == (status, status), headers
        form = await client.post("/api/control", content='{"command": "shutdown", "worker": null}')
        assert form.status_code == 415
        assert not worker.stopping
        assert (
            "frame-ancestors 'none'" in (await client.get("/")).headers["content-security-policy"]
        )
        ours = {"Origin": "http://localhost:5555"}
        assert (await client.post("/api/control", headers=ours, json=SHUTDOWN)).is_success
        assert worker.stopping


@pytest.mark.on("sqlite")
async def test_a_token_a_callback_and_read_only_mode_are_enforced(app):
    async with client_of(app, token="sesame", read_only=True, hosts="Ops.Example:443") as client:
        for path in ("/api/status", "/metrics"):
            for wrong in (b"no", b"sesame!", b"sesame x", b"sesame\xa0", b"\x85sesame"):
                refusal = await client.get(path, headers={"Authorization": b"Bearer " + wrong})
                assert refusal.status_code == 401, wrong
        client.headers.update({"Authorization": "Bearer sesame", "Host": "ops.example"})
        assert (await client.get("/api/status")).json()["read_only"]
        of_queues = ("queues/pause", "queues/resume")
        for path in ("control", "revoke", "dead/replay", "dead/discard", *of_queues):
            assert "read-only" in (await client.post(f"/api/{path}", json={})).json()["error"]

    async def is_staff(request):
        return request.cookies.get("role") == "staff"

    async with client_of(app, authorize=is_staff) as client:
        for path in ("/", "/api/status"):
            assert (await client.get(path)).status_code == 403
            assert (await client.get(path, headers={"Cookie": "role=staff"})).is_success
