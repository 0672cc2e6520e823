import pytest

from tests.support.django_tasks import BACKEND

pytestmark = pytest.mark.libraries


@pytest.mark.on("redis", "sqlite", "postgres", "amqp+store")
async def test_a_result_is_true_at_each_stage_and_in_another_process(project):
    project.set_backend(QUEUES=["default", "mail"])
    async with project.worker("-n", "w@here", "-c", "1"):
        id = await project.check("""
            JAMMED = "orders.tasks.Till.Jammed"
            before = timezone.now()
            held = hold.enqueue("gate")
            assert (held.status, held.attempts, held.started_at) == ("READY", 0, None)
            until(lambda: held.refresh() or held.status == "RUNNING")
            assert (held.worker_ids, held.finished_at, held.errors) == (["w@here"], None, [])
            pathlib.Path("gate").touch()
            assert finished(held).return_value is None and held.attempts == 1
            assert before <= held.enqueued_at <= held.started_at <= held.finished_at
            assert held.last_attempted_at == held.started_at

            for each in jam, ajam:
                (error,) = (failed := finished(each.enqueue("coin"))).errors
                assert (failed.status, error.exception_class_path) == ("FAILED", JAMMED)
                assert "raise Till.Jammed(text)" in error.traceback

            lucky = finished(third_time.enqueue())
            assert lucky.return_value == [JAMMED] * 2
            assert (lucky.attempts, len(lucky.errors)) == (3, 2)
            assert lucky.started_at < lucky.last_attempted_at
            unlucky = finished(third_time.enqueue(lucky=False))
            assert unlucky.worker_ids == ["w@here"] * 3
            for number, error in enumerate(unlucky.errors, 1):
                assert error.exception_class_path == JAMMED
                assert "Traceback" in error.traceback and f"attempt {number}" in error.traceback
            assert number == 3

            at = timezone.now() + datetime.timedelta(seconds=0.3)
            late = aecho.using(priority=-37, queue_name="mail", run_after=at)
            sent = late.enqueue((1, b"2"), text="x" * 100_000)
            assert finished(sent).started_at >= at - datetime.timedelta(seconds=0.01)  # rounding
            assert aecho.get_result(sent.id).task == late
            print(sent.id)
        """)
    await project.script(f"""
        from django.tasks import default_task_backend

        result = default_task_backend.get_result({id.strip()!r})
        task, call = result.task, [[[1, "2"]], {{"text": "x" * 100_000}}]
        assert result.return_value == [result.args, result.kwargs] == call
        assert task.module_path == "orders.tasks.aecho"
        assert (task.priority, task.queue_name) == (-37, "mail")
        assert task.run_after.tzinfo is not None
    """)


@pytest.mark.on("sqlite")
async def test_values_follow_djangos_rules_and_not_the_annotations(project):
    project.append(
        "orders/tasks.py",
        """
        @task
        def typed(when: "datetime.date", count: int):
            return repr((when, count))

        @task
        def returns(what):
            return {"date": __import__("datetime").date.today(), "huge": "x" * 20_000}[what]
        """,
    )
    project.set(AQWORKER={"max_message_size": 10_000, "history": False})
    project.set(USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    await project.check("""
        from django.db.models import IntegerChoices, TextChoices
        from django.utils.safestring import mark_safe

        with Harness(app) as harness:
            loose = typed.enqueue("2030-01-31", "many")
            odd = [TextChoices("Size", "S").S, IntegerChoices("N", "ONE").ONE, mark_safe("<b>")]
            plain = echo.enqueue(*odd, {"$": "set", "v": (1,)}, {1: 2}, 2**70, long="y" * 2000)
            wrong = [returns.enqueue("date"), returns.enqueue("huge"), jam.enqueue()]

            with raises(TypeError, "Unsupported type"):
                echo.enqueue(datetime.date.today())
            with raises(aqworker.PayloadTooLarge):
                echo.enqueue("x" * 20_000)
            (endless := []).append(endless)
            with raises(TypeError, "too deep"):
                echo.enqueue(endless)
            with raises(InvalidTask, "must be a datetime"):
                echo.using(run_after=datetime.timedelta(hours=1))
            naive = echo.using(run_after=datetime.datetime.now() + datetime.timedelta(hours=1))
            later = naive.enqueue()

            harness.drain_sync(check=False)
            assert finished(loose).return_value == "('2030-01-31', 'many')"
            expected = ["S", 1, "<b>", {"$": "set", "v": [1]}, {1: 2}, 2**70], {"long": "y" * 2000}
            assert finished(plain).return_value == list(expected)
            stored = echo.get_result(plain.id)
            assert (stored.args, stored.kwargs) == expected
            assert stored.enqueued_at <= stored.finished_at <= datetime.datetime.now()
            classes = [finished(each).errors[0].exception_class for each in wrong]
            assert classes == [TypeError, aqworker.PayloadTooLarge, TypeError], classes

            harness.advance_sync("59 min", check=False)
            assert (waiting := echo.get_result(later.id)).status == "READY"
            assert waiting.task == naive
            harness.advance_sync("2 min", check=False)
            assert echo.get_result(later.id).status == "SUCCESSFUL"
    """)


@pytest.mark.on("redis")
async def test_only_a_django_tasks_id_has_a_result_and_it_keeps_its_alias(project):
    project.set(TASKS={"default": {"BACKEND": BACKEND}, "bulk": {"BACKEND": BACKEND, "QUEUES": []}})
    await project.check("""
        @app.task(name="native")
        async def native(): ...

        ids = [native.enqueue_sync().id, app.send_sync("elsewhere").id, "0" * 32]
        for id in *ids, "", " ", "x" * 10_000, "\\0unique:", "\\ud800", None, 7:
            with raises(TaskResultDoesNotExist):
                default_task_backend.get_result(id)
            with raises(TaskResultDoesNotExist):
                asyncio.run(echo.aget_result(id))

        sent = echo.using(backend="bulk", queue_name="any", priority=-100).enqueue()
        with raises(TaskResultMismatch):
            aecho.get_result(sent.id)
        assert (found := echo.get_result(sent.id)) == sent and found.backend == "bulk"
        with raises(InvalidTask, "Queue 'any'"):
            echo.using(queue_name="any")

        by_name = echo.get_result(app.send_sync("orders.tasks.echo", [1]).id)
        assert (by_name.task, by_name.args, by_name.status) == (echo, [1], "READY")
        asyncio.run(app.queues.purge("any"))
        assert finished(sent).errors[0].exception_class is aqworker.TaskRevoked
    """)


@pytest.mark.on("amqp")
async def test_without_a_store_tasks_run_and_results_say_what_they_need(project):
    project.append("orders/tasks.py", "@task\ndef touch(name): open(name, 'w').close()\n")
    async with project.worker("-c", "1") as worker:
        assert "aqworker.W101" in worker.log
        await project.check("""
            assert not default_task_backend.supports_get_result
            soon = timezone.now() + datetime.timedelta(seconds=0.2)
            sent = touch.using(priority=-5, run_after=soon).enqueue("done")
            with raises(NotImplementedError, "store"):
                sent.refresh()
            until(pathlib.Path("done").exists)
        """)


@pytest.mark.on("sqlite")
async def test_large_arguments_give_way_to_later_ones_and_say_so(project):
    await project.check("""
        from aqworker.drivers import history

        history.ARGUMENTS_BUDGET = 5000
        async def run_both():
            async with app, app.worker():
                for each in sent:
                    await app.job(each.id).result(40)

        sent = [aecho.enqueue("x" * 3000, n=n) for n in range(2)]
        asyncio.run(run_both())
        stored = [aecho.get_result(each.id) for each in sent]
        assert sorted(each.args for each in stored) == [["<expired>"], ["x" * 3000]]
        assert [each.return_value[1] for each in stored] == [{"n": 0}, {"n": 1}]
    """)
