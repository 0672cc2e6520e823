"""`aqworker jobs`."""

import json

from tests.support.marks import ANY_STORE
from tests.support.waiting import until_letters

ESCAPES = "\x1b[2J[bold]\x07\r"


@ANY_STORE
async def test_jobs_are_searched_paged_and_shown_as_text_without_the_app(cli, app, make_app):
    @app.task(name="charge")
    async def charge(order: str) -> None:
        raise ValueError(order)

    @app.task(name="login", hide_arguments=True)
    async def login(password: str) -> None: ...

    async with app.worker():
        failed = await charge.enqueue(f"{ESCAPES} order 4711")
        await until_letters(app)
        by_name = await make_app().send("login", ["hunter2"], countdown="1h")
        first = await cli("jobs", "--limit", "1")
    assert by_name.id in first.stdout
    assert "(delayed)" in first.stdout
    assert "hunter2" not in first.stdout

    rest = await cli("jobs", "--state", "Failed", "--search", "4711", *first.stderr.split()[-2:])
    shown = await cli("jobs", failed.id)
    assert "raise ValueError(order)" in shown.stdout
    for output in rest.stdout, shown.stdout:
        assert failed.id in output
        assert "[bold]" in output
        assert not set("\x1b\x07\r") & set(output)
    (row,) = json.loads((await cli("jobs", "--task", "charge", "--json")).stdout)
    assert (row["args"], row["failure"]["type"]) == ([f"{ESCAPES} order 4711"], "ValueError")
    assert "no job has the id" in (await cli("jobs", "absent", status=1)).stderr
