"""Tasks with resources and middleware, which write what they do to the file in $DIARY."""

import os
from contextvars import ContextVar

from aqworker import App, Middleware, current_job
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
        request.set(job.headers["request"])
        try:
            yield
        except Exception as error:
            tell(f"reported {job.task} {error}")
            raise


app.add_middleware(Requests())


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


@app.task(name="misplaced")
def misplaced() -> str:
    return client.get()
