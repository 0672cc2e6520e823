import pytest

from tests.support.django_tasks import BACKEND

pytestmark = pytest.mark.libraries

RECEIVERS = """
import json, sys
from django.dispatch import receiver
from django.tasks.signals import task_enqueued, task_finished, task_started

NAMES = {task_enqueued: "enqueued", task_started: "started", task_finished: "finished"}

@receiver(list(NAMES))
def broken(**_):
    raise RuntimeError("a broken receiver")

@receiver(list(NAMES))
def write_down(signal, sender, task_result, **_):
    Order.objects.count()
    error = sys.exc_info()[1]
    line = [task_result.id, NAMES[signal], task_result.status, task_result.attempts]
    with open("heard", "a") as file:
        file.write(json.dumps([*line, error and type(error).__name__, sender.__name__]) + "\\n")

def heard(result):
    with open("heard") as file:
        lines = [json.loads(line) for line in file if line.endswith("\\n")]
    order = list(NAMES.values())  # a worker may be quicker than the sender's receivers
    own = [each[1:] for each in lines if each[0] == result.id]
    return sorted(own, key=lambda each: order.index(each[0]))
"""


@pytest.mark.on("redis")
async def test_each_signal_is_sent_once_however_the_task_ends(project):
    project.append("orders/tasks.py", RECEIVERS)
    project.append(
        "orders/tasks.py",
        """
        @task(time_limit=1)
        def killed():
            wait_for("never")

        @task(time_limit=1)
        async def cancelled():
            await asyncio.Event().wait()

        @task(acks_late=False)
        def crashes():
            os._exit(1)

        @task(executor="thread", hide_arguments=True)
        def log_in(password):
            raise ValueError(f"{password} is wrong")

        @task
        async def durable():
            await current_job().sleep("nap", 0.5)
        """,
    )
    own = {"BACKEND": "orders.backend.OwnBackend"}
    project.write("orders/backend.py", f"import {BACKEND.rpartition('.')[0]} as ours\n")
    project.append("orders/backend.py", "class OwnBackend(ours.AqworkerBackend): ...\n")
    project.set(DEBUG=True)  # so that Django's own log shows
    project.set(TASKS={"default": {"BACKEND": BACKEND, "QUEUES": ["default", "mail"]}, "own": own})
    await project.migrate()
    async with project.worker("-c", "2", "-Q", "default") as worker:
        await project.check("""
            def story(result, *, starts=1, end, error=None, sender="AqworkerBackend"):
                until(lambda: heard(result)[-1][0] == "finished")
                expected = [
                    ["enqueued", "READY", 0, None],
                    *(["started", "RUNNING", n + 1, None] for n in range(starts)),
                    ["finished", end, starts, error],
                ]
                assert finished(result).status == end and result.attempts == starts
                stories.append((result, [[*each, sender] for each in expected]))
                return result

            stories, timed = [], []
            for each in echo, aecho, durable:
                story(each.enqueue(), end="SUCCESSFUL")
            story(echo.using(backend="own").enqueue(), end="SUCCESSFUL", sender="OwnBackend")
            story(asyncio.run(aecho.aenqueue()), end="SUCCESSFUL")
            story(third_time.enqueue(), starts=3, end="SUCCESSFUL")
            story(third_time.enqueue(False), starts=3, end="FAILED", error="Jammed")
            for each in jam, ajam:
                story(each.enqueue("coin"), end="FAILED", error="Jammed")
            secret = story(log_in.enqueue("ses" + "ame"), end="FAILED", error="ValueError")
            assert (stored := log_in.get_result(secret.id)).args == ["<hidden>"]
            assert "ValueError: <hidden> is wrong" in stored.errors[0].traceback

            for each in [killed.enqueue(), cancelled.enqueue()]:
                (error,) = story(each, end="FAILED", error="TimeLimitExceeded").errors
                assert error.exception_class is aqworker.TimeLimitExceeded
                timed.append(stories.pop())
            (error,) = story(crashes.enqueue(), end="FAILED", error="TaskFailed").errors
            assert error.exception_class is aqworker.TaskFailed and "WorkerLost" in error.traceback

            running = hold.enqueue("never")
            until(lambda: running.refresh() or running.attempts and len(heard(running)) == 2)
            app.job(running.id).revoke_sync(terminate=True)
            (error,) = story(running, end="FAILED", error="TaskRevoked").errors
            assert error.exception_class is aqworker.TaskRevoked

            unstarted = echo.using(queue_name="mail").enqueue()
            app.job(unstarted.id).revoke_sync()
            asyncio.run(app.control.add_consumer("mail"))
            story(unstarted, starts=0, end="FAILED", error="TaskRevoked")

            for result, expected in stories:
                assert heard(result) == expected, (result.task.name, heard(result))
            for result, expected in timed:  # on a busy machine, the limit may pass before the start
                assert heard(result) in (expected, expected[::2]), heard(result)
        """)
    assert "a broken receiver" in worker.log
    assert "path=orders.tasks.log_in state=FAILED" in worker.log
    assert "sesame" not in worker.log


@pytest.mark.on("redis")
async def test_async_code_needs_no_thread_unless_a_plain_receiver_does(project):
    await project.check("""
        from unittest import mock
        from asgiref.sync import SyncToAsync

        heard = []

        async def listen(signal, task_result, **_):
            heard.append((signal, task_result.status))
            raise RuntimeError("a broken receiver")

        async def main():
            async with app.worker(worker_pool="threads"):
                result = await aecho.aenqueue(1)
                while not result.is_finished:
                    await asyncio.sleep(0.01)
                    await result.arefresh()
            assert (await aecho.aget_result(result.id)).return_value == [[1], {}]

        for signal in task_enqueued, task_started, task_finished:
            signal.connect(listen)
        with mock.patch.object(SyncToAsync, "__call__", side_effect=AssertionError("a thread")):
            asyncio.run(main())
        assert sorted(status for _, status in heard) == ["READY", "RUNNING", "SUCCESSFUL"], heard
    """)
