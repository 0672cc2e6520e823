import pytest

pytestmark = pytest.mark.libraries

NOTING = """
from aqworker.integrations.django import app

ran = []

@task
async def note(label):
    ran.append(label)

@app.task
async def native(label):
    ran.append(label)

async def run_all(count, **options):
    async with app.worker(worker_coroutines=1, worker_concurrency=1, **options):
        while len(ran) < count:
            await asyncio.sleep(0.01)
"""
LIMITED = """
from aqworker import Limit

@task(limit=Limit(concurrency=1))
async def limited(label):
    ran.append(label)
"""


@pytest.mark.on("redis", "sqlite", "postgres")
async def test_higher_priorities_go_first_and_other_jobs_stand_in_line_with_0(project):
    project.append("orders/tasks.py", NOTING + LIMITED)
    await project.check("""
        for priority in -100, -50, -10, -1:
            note.using(priority=priority).enqueue(priority)
        native.enqueue_sync("a"), note.enqueue("b"), native.enqueue_sync("c")
        for priority in 1, 10, 50, 100:
            note.using(priority=priority).enqueue(priority)
        assert asyncio.run(app.queues.stats("default"))["default"].ready == 11
        asyncio.run(run_all(11))
        assert ran == [100, 50, 10, 1, "a", "b", "c", -1, -10, -50, -100], ran

        ran.clear()
        for priority in -100, -1, 0, 100:
            limited.using(priority=priority).enqueue(priority)
        asyncio.run(run_all(4))
        assert ran == [100, 0, -1, -100], ran

        async def scheduled():
            async with app.worker(worker_pool="threads", hostname="w@here"):
                return await app.control.inspect(["w@here"], timeout=30).scheduled()

        later = timezone.now() + datetime.timedelta(hours=1)
        note.using(priority=-100, run_after=later).enqueue("later")
        assert [each["priority"] for each in asyncio.run(scheduled())["w@here"]] == [-4]
        assert asyncio.run(app.queues.purge("default"))
    """)


@pytest.mark.on("amqp")
async def test_on_rabbitmq_each_priority_has_its_queue_and_its_place_in_line(project):
    """The server pushes each lane by itself, so the slot is held until all have arrived."""
    project.append("orders/tasks.py", NOTING)
    await project.check("""
        priorities, gate = [-100, -50, -10, -1, 0, 1, 10, 50, 100], asyncio.Event()

        @app.task(name="first")
        async def first():
            await gate.wait()

        async def main():
            slots = {"worker_coroutines": 1, "worker_prefetch_multiplier": 20}
            async with asyncio.timeout(50), app.worker(worker_pool="threads", **slots) as worker:
                await first.enqueue()
                while not worker.parts.held_runs.running():
                    await asyncio.sleep(0.01)
                for priority in priorities:
                    await note.using(priority=priority).aenqueue(priority)
                while len(worker.parts.held_runs.reserved()) < len(priorities):
                    await asyncio.sleep(0.01)
                gate.set()
                while len(ran) < len(priorities):
                    await asyncio.sleep(0.01)

        asyncio.run(main())
        assert ran == priorities[::-1], ran
    """)


@pytest.mark.on("redis")
async def test_a_routed_or_unlisted_queue_has_the_priorities_too(project):
    project.append("orders/tasks.py", NOTING)
    project.append("shop/settings.py", "AQWORKER['task_routes'] = {'*.note': 'slow'}\n")
    await project.check("""
        from django.test import override_settings
        from aqworker.integrations.django.backend.priorities import level_of

        for levels in 1, 3, 5, 7, 9:
            scale = [level_of(priority, levels) for priority in range(-100, 101)]
            assert scale == sorted(scale) and len(set(scale)) == levels
            assert scale[99:102] == ([-1, 0, 1] if levels > 1 else [0, 0, 0])

        sent = [note.using(priority=each).enqueue(each) for each in (-5, 5)]
        assert app.job(sent[0].id).status_sync().queue == "slow"
        asyncio.run(run_all(2, queues=["slow"]))

        backend = f"{type(task_backends['default']).__module__}.AqworkerBackend"
        with override_settings(TASKS={"default": {"BACKEND": backend, "QUEUES": []}}):
            for each in -6, 6:
                note.using(priority=each, queue_name="made-up").enqueue(each)
            asyncio.run(run_all(4, queues=["made-up"]))
        assert ran == [5, -5, 6, -6], ran

        options = {"PRIORITY_LEVELS": " 1"}
        with override_settings(TASKS={"default": {"BACKEND": backend, "OPTIONS": options}}):
            with raises(InvalidTask, "priority"):
                note.using(priority=1)
    """)
