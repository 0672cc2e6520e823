"""Requests to the dashboard's JSON API. One that it cannot serve gets an error, and no crash."""

import json
from contextlib import suppress
from urllib.parse import urlencode

from aqworker import group
from aqworker.history.cursors import Bookmark, Cursor
from tests.support.dashboard import client_of
from tests.support.fuzzing.inputs import mutate

_KEY = f"dl-{'0' * 16}"
_SCAN = "1500000000.5_7_3"


def _requests(id):
    """Return valid parameters for each path that takes any."""
    marks = {name: Bookmark((2**40, "id"), _SCAN, _SCAN, 1) for name in ("queued", "delayed")}
    jobs = {"q": "a", "state": "pending,delayed", "task": "a", "queue": "default", "since": "1h"}
    jobs |= {"until": "2100-01-01T00:00Z", "before": str(Cursor(marks=marks)), "limit": 5}
    filters = {"queue": "default", "task": "a", "error": "a", "q": "a", "group": "a"}
    letter, queue = {"id": _KEY, "queue": "default"}, {"queue": "other"}
    many = {"letters": [{"key": _KEY, "queue": "default"}]}
    matching = {"matching": filters | {"as_of": {"default": {"key": _KEY, "died": 1.5}}}}
    rate = {"task_name": "a", "rate_limit": "1/s"}
    return {
        "GET history": {"seconds": 120},
        "GET queues": {"seconds": 120},
        "GET queue": {"name": "default", "seconds": 120},
        "GET queue/keys": {"name": "default"},
        "GET jobs": jobs,
        "GET tasks": jobs,
        "GET task": {"id": id},
        "GET task/arguments": {"id": id},
        "GET workflow": {"id": id, "pages": "journal-2,g1a2b3c4d-0"},
        "GET schedules/page": {"q": "a", "offset": 0, "limit": 5},
        "GET delayed": {"queue": "default", "q": "a", "after": _SCAN, "limit": 5},
        "GET dead": filters | {"limit": 5},
        "GET dead/search": filters | {"after": f"15-{_KEY}", "oldest": "true"},
        "GET dead/letter": letter,
        "POST queues/pause": queue,
        "POST queues/resume": queue,
        "POST queues/purge": queue,
        "POST control": {"command": "rate_limit", "worker": None, "arguments": rate},
        "POST revoke": {"id": "unknown", "terminate": False},
        "POST signal": {"id": id, "name": "a", "value": '{"a": [1]}'},
        "POST workflow/resume": {"id": id},
        "POST workflow/revoke": {"id": "unknown", "terminate": False},
        "POST schedules/run": {"name": "nightly"},
        "POST delayed/revoke": {"id": "unknown", "token": "0a", "due": 2e9},
        "POST dead/replay": letter,
        "POST dead/discard": letter,
        "POST dead/replay-many": many,
        "POST dead/discard-many": matching,
    }


async def fuzz(app, rng, rounds):
    @app.task(name="a")
    async def task(*arguments): ...

    await task.options(countdown=3600, fair_by="a").enqueue()
    job = await group(task.call(), task.call()).then(task).enqueue()
    requests = list(_requests(job.id).items())
    async with client_of(app) as client:
        for _ in range(rounds):
            request, parameters = rng.choice(requests)
            (method, path), data = request.split(), mutate(json.dumps(parameters).encode(), rng)
            try:
                await _check(client, method, f"/api/{path}", data)
            except Exception as error:
                error.add_note(f"{request} {data[:1500]!r}")
                raise


async def _check(client, method, path, data):
    if method == "GET":
        answer = await client.get(f"{path}?{_query(data)}")
    else:
        answer = await client.post(path, content=data, headers={"Content-Type": "application/json"})
    assert answer.status_code != 500
    assert answer.is_success or answer.json()["error"]


def _query(data):
    with suppress(ValueError, RecursionError, TypeError):
        return urlencode(dict(json.loads(data)), errors="surrogatepass")
    return urlencode({"q": data, "id": data, "name": data})
