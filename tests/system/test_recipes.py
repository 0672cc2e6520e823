"""Each recipe works as written, and does what its text says."""

import contextlib
import functools
import json
import re
import socket
import subprocess
import threading

import httpx
import pytest

from tests.support.examples import PROGRAMS, Examples
from tests.support.processes import ROOT
from tests.support.sentry import sentry_server
from tests.support.services import http_service
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.libraries]

LOCAL = "127.0.0.1"

_, *PARTS = re.split(r"^## (.*)", (ROOT / "docs/recipes.md").read_text(), flags=re.MULTILINE)
RECIPES = dict(zip(PARTS[::2], PARTS[1::2], strict=True))


def test_every_recipe_has_a_test():
    tests = [name for name in globals() if name.startswith("test_")]
    for title in RECIPES:
        words = re.sub(r"\W", "_", title.lower())
        assert any(name.startswith(f"test_{words}_") for name in tests)


async def test_package_layout_serves_a_worker_a_sender_and_a_test(tmp_path):
    recipe = Examples(RECIPES["Package layout"], tmp_path)
    async with recipe.worker():
        await recipe.run_all()
    await recipe.run("pytest")


async def until_idle(recipe):
    """Wait until the recipe's queue has no job left, and require that none has failed."""

    async def counts_if_idle():
        output = await recipe.run("aqworker", "-A", "tasks", "queues", "--json")
        counts = json.loads(output)["default"]
        return not any(counts[state] for state in ("ready", "unacked", "delayed")) and counts

    assert (await until(counts_if_idle, timeout=40))["dead"] == 0


async def test_ordered_webhooks_wait_for_a_retry_of_their_own_customer_only(tmp_path):
    def events_of(customer):
        return [each.json["event"] for each in requests if each.path == f"/{customer}"]

    def answer(request):
        """Acme is down at first, and until Globex has had all its events."""
        is_down = len(events_of("acme")) == 1 or len(events_of("globex")) < 3
        return (503 if request.path == "/acme" and is_down else 200), {}

    with http_service(answer) as (url, requests):
        recipe = Examples(RECIPES["Ordered webhooks"], tmp_path, HOOKS_URL=url, NO_PROXY=LOCAL)
        async with recipe.worker():
            await recipe.run_all()
            await until_idle(recipe)
    assert events_of("globex") == ["created", "paid", "shipped"]
    *tries, paid, shipped = events_of("acme")
    assert (set(tries), paid, shipped) == ({"created"}, "paid", "shipped")
    assert len(tries) > 1
    assert len({each.headers["Webhook-Id"] for each in requests}) == 6


async def test_re_indexing_runs_once_for_a_burst_and_once_more_for_edits_meanwhile(tmp_path):
    edited = threading.Event()

    def answer(request):
        return (200 if edited.wait(40) else 500), {}

    with http_service(answer) as (url, requests):
        recipe = Examples(RECIPES["Re-indexing"], tmp_path, SEARCH_URL=url, NO_PROXY=LOCAL)
        await recipe.run_all()
        async with recipe.worker():
            await until(lambda: requests, timeout=40)
            edits = "save_page(7, 'Hello, w'); save_page(7, 'Hello, world')"
            await recipe.run("python", "-c", f"from tasks import *; {edits}")
            edited.set()
            await until_idle(recipe)
    indexed = [(each.path, each.json["text"]) for each in requests]
    assert indexed == [("/pages/7", "Hello"), ("/pages/7", "Hello, world")]


async def test_a_rate_limited_api_is_called_at_its_rate_and_left_alone_when_it_asks(tmp_path):
    def of(account):
        return [each for each in requests if each.path.startswith(f"/{account}/")]

    def answer(request):
        return (429, {"Retry-After": "3"}) if of("acme") == [request] else (200, {})

    with http_service(answer) as (url, requests):
        recipe = Examples(RECIPES["A rate-limited API"], tmp_path, CRM_URL=url, NO_PROXY=LOCAL)
        await recipe.run_all()
        async with recipe.worker():
            await until_idle(recipe)
    (refused, *acme), globex = of("acme"), of("globex")
    wanted = [(kind, id) for kind in ("contacts", "deals") for id in range(3)]
    for served in (acme, globex):
        assert sorted((each.path.rpartition("/")[2], each.json["id"]) for each in served) == wanted
        # A request can be late, but the one after the next starts only once that has ended.
        assert all(b.at - a.at >= 0.2 for a, b in zip(served, served[2:], strict=False))
    assert acme[0].at - refused.at >= 3
    assert any(refused.at < each.at < acme[0].at for each in globex)


async def test_per_tenant_schedules_are_changed_and_sent_under_a_running_worker(tmp_path):
    recipe = Examples(RECIPES["Per-tenant schedules"], tmp_path)
    async with recipe.worker() as worker:
        (listing,) = await recipe.run_all()
        (row,) = listing.splitlines()[1:]
        assert re.match(r"report-7 .* 30 9 \* \* MON-FRI \(Asia/Tokyo\)", row)
        choice = "set_report_time(9, '* * * * * *', 'UTC')"
        await recipe.run(
            "python", "-c", f"import asyncio; from tasks import *; asyncio.run({choice})"
        )
        await until(lambda: worker.log.count("report for tenant 9") > 1)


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
