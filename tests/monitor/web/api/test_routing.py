import pytest

from tests.support.dashboard import client_of


@pytest.mark.on("sqlite")
async def test_bad_requests_get_a_reason(app):
    async with app.worker(), client_of(app) as client:
        for path, body, status, reason in [
            ("control", {"command": "shutdown"}, 400, "worker"),
            ("control", {"command": "pool_restart", "worker": None}, 400, "no command"),
            ("control", {"command": "pool_grow", "worker": "gone@h"}, 409, "gone@h: no answer"),
            ("control", {"command": "rate_limit", "worker": None}, 409, "task_name"),
            ("revoke", {"id": ""}, 409, "task_id"),
            ("revoke", {"id": "x" * 100_000}, 413, "at most"),
            ("dead/replay", {"id": "x", "queue": "default"}, 404, "no dead letter"),
        ]:
            response = await client.post(f"/api/{path}", json=body)
            assert (response.status_code, reason in response.json()["error"]) == (status, True)
        assert (await client.get("/api/tasks?state=dun")).status_code == 400
        assert (await client.get("/api/task?id=never")).status_code == 404
