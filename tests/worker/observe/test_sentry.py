"""What the real Sentry SDK sends, with no set-up that is particular to aqworker."""

import asyncio
import json
import sys

import pytest

from tests.support import processes
from tests.support.scene import PLACES
from tests.support.sentry import sentry_server
from tests.support.waiting import until_letters

pytestmark = [pytest.mark.libraries, pytest.mark.on("redis")]

INIT = """
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

def init():
    integrations = [LoggingIntegration(event_level=logging.ERROR)]
    sentry_sdk.init(os.environ["DSN"], integrations=integrations)
    sentry_sdk.set_tag("region", "eu")
"""
TASKS = """
from aqworker import Reject, RetryLater
init()

@everywhere
def tagged(text: str) -> None:
    sentry_sdk.set_tag(text, "yes")
    sentry_sdk.set_user({"id": text})
    logger.warning("crumb %s", text)
    raise LookupError(text)

@everywhere
def log_and_raise(text: str) -> None:
    try:
        raise OSError(text)
    except OSError:
        logger.exception("gave up")
        raise

@everywhere(retry=Retry(2, backoff=0))
def give_up(text: str) -> None:
    try:
        raise TimeoutError(text)
    except TimeoutError as error:
        raise RetryLater() from error

@everywhere(retry=Retry(2, backoff=0))
def recover(text: str) -> None:
    assert current_job().attempt == 2

@everywhere
def reject(text: str) -> None:
    raise Reject(text)
"""


@pytest.fixture
def events(monkeypatch):
    with sentry_server() as (dsn, events):
        monkeypatch.setenv("DSN", dsn)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield events


def chain(event):
    """Each exception's type and innermost function, from the first cause on."""
    return [
        (each["type"], each["stacktrace"]["frames"][-1]["function"])
        for each in event["exception"]["values"]
    ]


async def test_a_final_failure_is_one_event_with_its_exception_and_only_its_own_scope(
    scene, events
):
    await scene.start(INIT + TASKS)
    expected = {
        "tagged": [("LookupError", "tagged")],
        "fail": [("KeyError", "fail"), ("Declined", "fail")],
        "speak": [("KeyError", "speak")],
        "log_and_raise": [("OSError", "log_and_raise")],
        "give_up": [("TimeoutError", "give_up")],
        "reject": [("Reject", "reject")],
    }
    ids = {name: await scene.run_everywhere(name) for name in expected}
    await scene.run_everywhere("recover")
    secret = await scene.run_everywhere("fail_in_secret", "hunter" + "2")
    log = await scene.stop()

    for place in PLACES:
        for name, exceptions in expected.items():
            (event,) = events.of(ids[name][place])
            assert chain(event) == exceptions
            assert (event["tags"]["region"], event["tags"]["task_id"]) == ("eu", ids[name][place])
            crumbs = [each.get("message") for each in event["breadcrumbs"]["values"]]
            scope = set(PLACES) & event["tags"].keys(), event.get("user", {}).get("id"), crumbs
            own = {place}, place, [f"crumb {place}"]
            assert scope == (own if name == "tagged" else (set(), None, []))
        (event,) = events.of(secret[place])
        assert chain(event) == [
            (each, "fail_in_secret") for each in ("ValueError", "PermissionError")
        ]
    assert len(events) == len(PLACES) * (len(expected) + 1)
    assert "hunter2" not in json.dumps(events) + log


async def test_failures_with_no_exception_are_one_event_each_and_group_apart(app, scene, events):
    expiring = await app.send("speak_loop", ["late"], expires=0.001)
    await scene.start(INIT + "init()", task_unknown_grace=0, task_max_crashes=2)
    jobs = [("overrun", "loop"), ("overrun", "loop"), ("overrun", "process")]
    jobs += [("crash", "process"), ("100%unknown", "loop")]
    ids = await asyncio.gather(*(scene.run(*job) for job in jobs))
    await until_letters(app, len(jobs) + 1)
    await scene.stop()
    assert [
        event["logentry"]["message"] for id in (*ids, expiring.id) for event in events.of(id)
    ] == [
        "overrun_loop[%s] became a dead letter (failed): TimeLimitExceeded: %s",
        "overrun_loop[%s] became a dead letter (failed): TimeLimitExceeded: %s",
        "overrun_process[%s] became a dead letter (failed): TimeLimitExceeded: %s",
        "crash_process[%s] became a dead letter (crashed): WorkerLost: %s",
        "100%%unknown_loop[%s] became a dead letter (unknown-task): UnknownTask: %s",
        "speak_loop[%s] became a dead letter (expired): Expired: %s",
    ]
    assert len(events) == len(jobs) + 1


async def test_a_child_that_is_replaced_at_once_still_sends_its_event(scene, events):
    await scene.start(INIT + TASKS, "--max-tasks-per-child", 1)
    ids = [await scene.run("tagged", "process") for _ in range(2)]
    await scene.stop()
    assert [len(events.of(id)) for id in ids] == [1, 1]


EMBEDDED = """
async def main():
    init()
    async with app.worker(worker_concurrency=1):
        jobs = [await app.send(name, ["x"]) for name in ("speak_process", "fail_process")]
        await asyncio.gather(*(job.result(40) for job in jobs), return_exceptions=True)

if __name__ == "__main__":
    asyncio.run(main())
"""


async def test_a_reporter_that_only_the_worker_has_gets_a_childs_exceptions(conf, events, tmp_path):
    (tmp_path / "main.py").write_text(f"from tests.support.heard import *\n{INIT}{EMBEDDED}")
    env = processes.environment(**conf)
    done = await processes.run(sys.executable, "main.py", cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    assert sorted(map(chain, events)) == [
        [("KeyError", "fail"), ("Declined", "fail")],
        [("KeyError", "speak")],
    ]
