import pytest

from aqworker import InvalidArgument, TaskFailed, TaskRevoked, group
from tests.support.marks import ANY_STORE
from tests.support.waiting import until, until_letters, until_stats
from tests.support.workflow_steps import Steps

pytestmark = ANY_STORE


@pytest.fixture
def steps(app):
    return Steps(app)


def kinds(values):
    if isinstance(values, list):
        return list(map(kinds, values))
    return values.type if isinstance(values, TaskFailed) else values


@pytest.mark.parametrize("reader", ["a fan-in", "the handle", "a chain's job"])
async def test_each_bad_ending_takes_its_members_place(app, steps, reader):
    same, broken = steps.same, steps.broken
    members = group(
        same.call(1),
        broken.call(),
        same.call(2).then(broken).then(same),
        group(same.call(3), broken.call(), broken.call()),
        group(same.call(4), broken.call(), return_exceptions=True),
        same.options(expires=0).call(5),
        same.options(stamps={"doomed": 1}).call(6),
        same.options(queue="unserved").call(7),
        return_exceptions=True,
    )
    work = {"a fan-in": members.then(same), "the handle": members}
    await app.control.revoke_by_stamped_headers({"doomed": 1})
    async with app.worker(queues=["default"]):
        job = await work.get(reader, group().then(members)).enqueue()
        await until_letters(app, 6)
        await app.queues.purge("unserved")
        values = await job.result(20)
    assert kinds(values) == [
        *(1, "ValueError", "ValueError", "ValueError", [4, "ValueError"]),
        *("Expired", "Revoked", "Purged"),
    ]
    assert (values[1].message, "in broken" in values[1].traceback) == ("attempt 2", True)


async def test_only_the_error_tasks_inside_a_member_are_sent(app, steps):
    member = group(steps.broken.call(), steps.broken.call()).on_error(steps.alert, "inside")
    members = group([member], return_exceptions=True).on_error(steps.alert, "its own")
    async with app.worker():
        fan_in = await members.then(steps.same).on_error(steps.alert, "around").enqueue()
        alone = await members.enqueue()
        assert kinds([await fan_in.result(20), await alone.result(20)]) == [["ValueError"]] * 2
        await until_letters(app, 4)
        await until_stats(app, ready=0, unacked=0, delayed=0)
    assert ([label for label, _ in steps.alerts], len(steps.ran)) == (["inside"] * 2, 1)


async def test_revoking_the_chain_around_the_group_still_ends_it(app, steps):
    late = steps.same.options(countdown="1h").call(2)
    members = group(steps.same.call(1), late, return_exceptions=True)
    job = await members.then(steps.same).on_error(steps.alert).enqueue()
    await job.revoke()
    async with app.worker():
        await until(lambda: steps.alerts)
    with pytest.raises(TaskRevoked):
        await job.result(20)
    assert steps.ran == []


async def test_a_hidden_members_error_loses_its_text(app, steps):
    @app.task(hide_arguments=True)
    async def log_in(password: str) -> None:
        raise ValueError(password)

    async with app.worker():
        job = (
            await group([log_in.call("hunter2")], return_exceptions=True).then(steps.same).enqueue()
        )
        (error,) = await job.result(20)
    assert (error.type, error.message, error.traceback) == ("ValueError", "<hidden>", "")


async def test_long_failures_are_cut_to_fit_but_long_results_fail_the_whole(make_app):
    app = make_app(max_message_size=40_000)
    same = Steps(app).same

    @app.task
    async def verbose() -> None:
        raise ValueError("é" * 9000)

    inner = group([verbose.call()] * 6, return_exceptions=True)
    large = group(*[same.call("x" * 25_000)] * 2, verbose.call(), return_exceptions=True)
    async with app.worker():
        lists = await (await group([inner] * 5).then(same).enqueue()).result(20)
        with pytest.raises(TaskFailed, match="results is too large"):
            await (await large.then(same).enqueue()).result(20)
    assert kinds(lists) == [["ValueError"] * 6] * 5
    assert lists[0][0].message.startswith("éé")


@pytest.mark.on("sqlite")
async def test_a_follower_that_cannot_take_a_failure_is_refused(app, double):
    @app.task
    async def strict(numbers: list[int]) -> None: ...

    @app.task
    async def lenient(numbers: list[int | Exception]) -> None: ...

    members = group([double.call(1)], return_exceptions=True)
    members.then(lenient)
    for work in (members, double.call(1).then(members)):
        with pytest.raises(InvalidArgument, match=r"'numbers' must be list\[int], but a group"):
            work.then(strict)
