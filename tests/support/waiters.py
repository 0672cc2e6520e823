"""Plain functions that wait for other jobs, for tests that need real pool processes."""

import os

from aqworker import App, SoftTimeLimitExceeded, current_job, group

app = App("waiters")


@app.task(name="double")
async def double(x: int) -> int:
    return 2 * x


@app.task(name="total")
def total(count: int) -> int:
    return sum(group(double.call(x) for x in range(count)).enqueue_sync().result_sync())


app.task(total.function, name="total_in_thread", executor="thread")


@app.task(name="descend")
def descend(depth: int) -> int:
    return descend.enqueue_sync(depth - 1).result_sync() + 1 if depth else 0


@app.task(name="wait_for_self")
def wait_for_self() -> None:
    app.job(current_job().id).result_sync()


@app.task(name="fork")
def fork(has_store: bool) -> int:
    """Return the exit status of a fork that reads its parent's job and one of its own."""
    inherited = double.options(countdown=3600).enqueue_sync(1)
    if (pid := os.fork()) == 0:
        status = 1
        try:
            assert double.enqueue_sync(2).result_sync(20) == 4
            try:
                assert inherited.status_sync().state == "PENDING"
                status = 0 if has_store else 2
            except Exception as error:
                status = 0 if "this is a fork" in str(error) and not has_store else 3
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@app.task(name="give_up", soft_time_limit=0.2)
def give_up() -> str:
    try:
        return str(double.options(countdown=3600).enqueue_sync(1).result_sync())
    except SoftTimeLimitExceeded:
        return "gave up"
