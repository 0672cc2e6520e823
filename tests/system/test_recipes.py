"""Each recipe works as written, and does what its text says."""

import contextlib
import functools
import json
import re
import socket
import subprocess

import httpx
import pytest

from tests.support.examples import PROGRAMS, Examples
from tests.support.processes import ROOT
from tests.support.sentry import sentry_server
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.libraries]

_, *PARTS = re.split(r"^## (.*)", (ROOT / "docs/recipes.md").read_text(), flags=re.MULTILINE)
RECIPES = dict(zip(PARTS[::2], PARTS[1::2], strict=True))


def test_every_recipe_has_a_test():
    tests = [name for name in globals() if name.startswith("test_")]
    for title in RECIPES:
        assert any(name.startswith(f"test_{title.lower().replace(' ', '_')}_") for name in tests)


async def test_package_layout_serves_a_worker_a_sender_and_a_test(tmp_path):
    recipe = Examples(RECIPES["Package layout"], tmp_path)
    async with recipe.worker():
        await recipe.run_all()
    await recipe.run("pytest")


async def test_sentry_gets_one_event_for_three_attempts(tmp_path):
    with sentry_server() as (dsn, events):
        recipe = Examples(RECIPES["Sentry"], tmp_path, SENTRY_DSN=dsn, NO_PROXY="127.0.0.1")
        async with recipe.worker() as worker:
            (id,) = await recipe.run_all()
            await until(lambda: events, timeout=40)
            worker.process.terminate()  # which sends any further events
            assert await worker.exit_status() == 0
    (event,) = events
    assert [each["type"] for each in event["exception"]["values"]] == ["ConnectionError"]
    assert event["user"]["id"] == "ada"
    assert event["tags"] == {"task_name": "tasks.charge", "task_id": id.strip()}


async def test_structlog_renders_a_tasks_line_and_its_failure_with_what_it_bound(tmp_path):
    recipe = Examples(RECIPES["structlog"], tmp_path)
    async with recipe.worker() as worker:
        (id,) = await recipe.run_all()
        await worker.logs("LookupError")
    lines = [json.loads(line) for line in worker.log.partition("\nready\n")[2].splitlines()]
    own, failure = [line for line in lines if "order" in line]
    bound = {"task": "tasks.ship", "job": id.strip(), "order": 7}
    assert own == {"event": "packing", "level": "info", "boxes": 2, **bound}
    assert failure.items() > {"level": "error", **bound}.items()
    assert failure["exception"].endswith("LookupError: no such address")


async def test_rolling_deploys_lose_no_job_of_either_version(tmp_path):
    broker = f"sqlite:///{tmp_path}/queue.db"
    recipe = Examples(RECIPES["Rolling deploys"], tmp_path, AQWORKER_BROKER_URL=broker)

    async def in_version(version, code):
        return await recipe.run("python", "-c", f"from tasks import *; {code}", subfolder=version)

    async with recipe.worker("old") as old:
        await in_version("new", "charge.options(id='early').enqueue_sync(1, currency='USD')")
        await old.logs("tasks.charge")
        old.process.terminate()
        assert await old.exit_status() == 0
    async with recipe.worker("new"):
        await in_version("old", "assert bill.enqueue_sync(2).result_sync(30) == '2 in EUR'")
        await in_version("new", "assert charge.job('early').result_sync(30) == '1 in USD'")


@contextlib.asynccontextmanager
async def browser_for(recipe, command, *own_options):
    """Run a web server's command on a private socket, for which `{fd}` stands in the options."""
    program, *arguments = command
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [*PROGRAMS[program], *(each.format(fd=fd) for each in own_options), *arguments]
        with subprocess.Popen(command, cwd=recipe.folder, env=recipe.env, pass_fds=[fd]) as server:
            try:
                options = {"headers": {"Connection": "close"}, "timeout": 40, "trust_env": False}
                async with httpx.AsyncClient(base_url=url, **options) as browser:
                    yield browser
            finally:
                server.terminate()


async def test_gunicorn_with_gevent_serves_a_jobs_result(tmp_path):
    recipe = Examples(RECIPES["gunicorn with gevent"], tmp_path)
    (command,) = recipe.commands
    server = browser_for(recipe, command, "--bind=fd://{fd}", "--no-control-socket")
    async with recipe.worker(), server as browser:
        assert (await browser.get("/ada")).text == "Hello, ada"


TRANSACTIONS = (ROOT / "docs/transactions.md").read_text()
# An order for a lamp fails only at its commit.
ORDERS = """
    CREATE TABLE orders (
        id serial, item text UNIQUE DEFERRABLE INITIALLY DEFERRED, confirmed boolean
    );
    INSERT INTO orders (item, confirmed) VALUES ('lamp', false)
"""


@pytest.fixture
def shop_database(postgres_server):
    name = postgres_server.new_database()
    postgres_server.call(ORDERS, database=name)
    url = postgres_server.url_of(name).replace("postgresql:", "postgresql+asyncpg:")
    return url, functools.partial(postgres_server.call, database=name)


@pytest.mark.parametrize("broker", ["postgres", "outbox"])
async def test_fastapi_runs_a_task_only_if_its_order_commits(
    broker, shop_database, own_redis, tmp_path
):
    url, query = shop_database
    page = TRANSACTIONS if broker == "outbox" else TRANSACTIONS.partition("## The outbox")[0]
    recipe = Examples(page, tmp_path, DATABASE_URL=url, REDIS_URL=own_redis().url)
    server = browser_for(recipe, recipe.commands.pop(), "--fd={fd}")
    async with recipe.worker(), server as browser:
        assert (await browser.post("/orders?item=unicorn")).status_code == 409
        assert (await browser.post("/orders?item=lamp")).status_code == 500
        job = (await browser.post("/orders?item=desk")).json()["job"]
        assert await recipe.run("aqworker", "-A", "shop.tasks", "result", job) == '"desk"\n'
        assert dict(query("SELECT item, confirmed FROM orders")) == {"lamp": False, "desk": True}
        await recipe.run_all()
        assert await recipe.dead_letters_when_idle() == 0  # a task with no order would be one
    [(results,)] = query("SELECT count(*) FROM aqworker.entries")
    assert bool(results) == (broker == "postgres")


async def test_the_harness_follows_a_commit_and_a_rollback(shop_database, tmp_path):
    url, _ = shop_database
    page = re.sub(r"## The outbox.*(?=## Testing)", "", TRANSACTIONS, flags=re.DOTALL)
    await Examples(page, tmp_path, DATABASE_URL=url).run("pytest")
