"""Tasks with resources and middleware, which write what they do to the file in $DIARY."""

import os
from contextvars import ContextVar
from decimal import Decimal

from aqworker import App, Middleware, Retry, current_job
from tests.support.sample import note

app = App("equipped")
request = ContextVar("request", default="none")


def tell(text):
    note(os.environ["DIARY"], f"{os.getpid()} {text}")


class Requests(Middleware):
    def around_enqueue(self, enqueueing):
        enqueueing.headers["request"] = request.get()
        yield

    def around_run(self, job):
        request.set(job.headers.get("request"))
        try:
            yield
        except Exception as error:
            tell(f"reported {job.task} {error}")
            raise


class Audit(Middleware):
    def around_run(self, job):
        result = yield
        if job.task.startswith("audited"):
            tell(f"{job.task} {job.args} {dict(job.kwargs)} {result!r} {job.is_last_attempt}")


app.add_middleware(Requests())
app.add_middleware(Audit())


@app.resource
def database():
    tell("open database")
    yield f"database of {os.getpid()}"
    tell("close database")


@app.resource
async def client():
    tell("open client")
    yield f"client on {database.get()}"
    tell("close client")


@app.resource(where="pool")
def model():
    if os.environ.get("BREAK_MODEL"):
        raise FileNotFoundError("no weights")
    tell("open model")
    yield "model"
    tell("close model")


@app.task(name="on_loop")
async def on_loop(fail: bool = False) -> list[str]:
    assert not fail, current_job().attempt
    return [request.get(), client.get()]


@app.task(name="in_thread", executor="thread")
def in_thread() -> list[str]:
    return [request.get(), database.get()]


@app.task(name="in_pool")
def in_pool(fail: bool = False) -> list[str]:
    assert not fail, current_job().attempt
    return [request.get(), database.get(), model.get()]


def audited(price: Decimal, count: int) -> Decimal:
    return price * count


app.task(audited, name="audited_in_thread", executor="thread")
app.task(audited, name="audited_in_pool", aliases=["priced"], retry=Retry(2))


@app.task(name="audited_on_loop")
async def audited_on_loop(price: Decimal, count: int) -> Decimal:
    return price * count


@app.task(name="misplaced")
def misplaced() -> str:
    return client.get()


@app.resource(queues=["ml"])
def weights():
    tell("open weights")
    yield "weights"


@app.task(name="predict")
def predict() -> str:
    return weights.get()
