import compileall
import contextlib
import importlib
import itertools
import os
import secrets

import asyncpg
import pytest
import redis
from hypothesis import settings as hypothesis_settings

from aqworker import App, Settings
from aqworker.config.routes import EVERY_PRIORITY
from aqworker.drivers.backend import Backend
from tests.support import leftovers, processes
from tests.support.admin import Admin
from tests.support.marks import ANY_BROKER, EVERY_BROKER
from tests.support.postgres import PgBouncer, PostgresServer
from tests.support.proxy import Proxy
from tests.support.servers import MissingProgram, RabbitServer, RedisServer, SlottedRedis
from tests.support.tls import Certificates
from tests.support.topologies import RedisCluster

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

for variable in [name for name in os.environ if name.upper().startswith("AQWORKER_")]:
    del os.environ[variable]

DRIVER_TESTS = processes.ROOT / "tests/drivers"
SLOW_FIXTURES = {"rabbit_server", "redis_cluster", "postgres_server", "own_postgres"}
SLOW_FIXTURES |= {"start_worker", "cli"}
SLOW_FIXTURES |= {"sample", "cluster", "equipped"}  # their tasks run in pool processes


def pytest_addoption(parser):
    parser.addoption(
        "--brokers",
        choices=["usual", "others", "all"],
        default="usual",
        help="run each test on its usual brokers, on those that it names in `also`, or on all",
    )
    parser.addoption(
        "--redis-cluster", action="store_true", help="run the Redis tests on a Redis Cluster"
    )
    parser.addoption(
        "--redis-slotted", action="store_true", help="run them on one Redis that enforces slots"
    )
    parser.addoption(
        "--postgres", action="store_true", help="run only the tests on PostgreSQL, `also` included"
    )
    parser.addoption("--pgbouncer", action="store_true", help="run those through PgBouncer")
    parser.addoption(
        "--postgres-store", action="store_true", help="run amqp+store with PostgreSQL as the store"
    )


def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile these."""
    if not hasattr(session.config, "workerinput"):
        for folder in ("src", "tests/support", "benchmarks/chaos"):
            compileall.compile_dir(processes.ROOT / folder, quiet=2)


def pytest_generate_tests(metafunc):
    if "kind" in metafunc.fixturenames:
        test = metafunc.definition
        default = EVERY_BROKER if test.path.is_relative_to(DRIVER_TESTS) else ANY_BROKER
        mark = test.get_closest_marker("on") or default
        others = mark.kwargs.get("also", ())
        others = [pytest.param(kind, marks=pytest.mark.other_broker) for kind in others]
        metafunc.parametrize("kind", [*mark.args, *others])


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _kind_of(item).startswith(("amqp", "postgres")) or SLOW_FIXTURES.intersection(
            item.fixturenames
        ):
            item.add_marker("slow")
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item)])
    items[:] = filter(_is_wanted, items)


def _kind_of(item):
    return item.callspec.params.get("kind", "") if hasattr(item, "callspec") else ""


def _is_wanted(item):
    config = item.config
    if config.getoption("--redis-cluster") or config.getoption("--redis-slotted"):
        return (
            "conf" in item.fixturenames
            and _kind_of(item) == "redis"
            and not item.get_closest_marker("one_server")
            and not {"proxy", "raw_redis", "own_redis"}.intersection(item.fixturenames)
        )
    if config.getoption("--postgres") or config.getoption("--pgbouncer"):
        return _kind_of(item) == "postgres"
    if config.getoption("--postgres-store"):
        return _kind_of(item) == "amqp+store"
    group = "others" if item.get_closest_marker("other_broker") else "usual"
    return config.getoption("--brokers") in (group, "all") or item.nodeid in config.args


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI may skip nothing. {report.longrepr[2]}"
    return report


def _launch(kind, folder, *options, **more):
    try:
        return kind(folder, *options, **more)
    except MissingProgram as missing:
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory, tls):
    with _launch(RedisServer, tmp_path_factory.mktemp("redis"), tls=tls) as server:
        yield server


@pytest.fixture(scope="session")
def redis_cluster(tmp_path_factory):
    with _launch(RedisCluster, tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def slotted_redis(tmp_path_factory):
    with _launch(SlottedRedis, tmp_path_factory.mktemp("slotted")) as server:
        yield server


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="session")
def rabbit_server(tmp_path_factory, tls):
    with _launch(RabbitServer, tmp_path_factory.mktemp("rabbitmq"), tls=tls) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server(tmp_path_factory):
    with _launch(PostgresServer, tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(tmp_path_factory, postgres_server):
    with _launch(PgBouncer, tmp_path_factory.mktemp("pgbouncer"), postgres_server) as pooler:
        yield pooler


@pytest.fixture
def own_postgres(tmp_path_factory):
    """Start a PostgreSQL, with settings, that the test may break."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            _launch(PostgresServer, tmp_path_factory.mktemp("postgres"), **settings)
        )


@pytest.fixture
def breakable_postgres(conf, own_postgres, pytestconfig, tmp_path_factory):
    """Point `conf` at a PostgreSQL that the test may break, behind a PgBouncer if that is asked."""
    with contextlib.ExitStack() as stack:
        front = server = own_postgres()
        if pytestconfig.getoption("--pgbouncer"):
            folder = tmp_path_factory.mktemp("pgbouncer")
            # By default it waits for 15 s before it tries a server again.
            front = stack.enter_context(_launch(PgBouncer, folder, server, server_login_retry=1))
        conf["broker_url"] = front.url
        yield server


@pytest.fixture
def own_redis(tmp_path_factory):
    """Start a Redis, with options, that the test may break."""
    with contextlib.ExitStack() as stack:
        yield lambda *options: stack.enter_context(
            _launch(RedisServer, tmp_path_factory.mktemp("redis"), *options)
        )


@pytest.fixture
def raw_redis(redis_server):
    with redis.Redis.from_url(redis_server.url, protocol=2) as client:
        yield client


@pytest.fixture
def conf(kind, request, tmp_path):
    """The settings of one deployment, apart from every other test's."""
    conf = {"namespace": f"t{secrets.token_hex(6)}"}
    if kind == "sqlite":
        conf["broker_url"] = f"sqlite:///{tmp_path}/queue.db"
    elif kind == "postgres":
        pooled = request.config.getoption("--pgbouncer")
        conf["broker_url"] = request.getfixturevalue(
            "pgbouncer" if pooled else "postgres_server"
        ).url
    elif kind == "redis" and request.config.getoption("--redis-cluster"):
        conf["broker_url"] = request.getfixturevalue("redis_cluster").url
    elif kind == "redis" and request.config.getoption("--redis-slotted"):
        conf["broker_url"] = request.getfixturevalue("slotted_redis").url
    elif kind == "redis":
        conf["broker_url"] = request.getfixturevalue("redis_server").url
    else:
        conf["broker_url"] = request.getfixturevalue("rabbit_server").url
    if kind == "amqp+store":
        conf["store_url"] = request.getfixturevalue("redis_server").url
    client = request.getfixturevalue("raw_redis") if kind in ("redis", "amqp+store") else None
    postgres = request.getfixturevalue("postgres_server") if kind == "postgres" else None
    if kind == "amqp+store" and request.config.getoption("--postgres-store"):
        postgres = request.getfixturevalue("postgres_server")
        conf["store_url"] = postgres.url
    yield conf
    if postgres is not None:
        assert not leftovers.clear(postgres), "only queues may last for ever"
    if client is not None:
        queues = (b":queues", b":inline", b":pool", b":suspect", b":delayed")
        queues += tuple(f"-{abs(priority)}".encode() for priority in EVERY_PRIORITY if priority)
        queues += (b":paused", b":schedules:{all}:due", b":bodies", b":heads")
        keys = client.keys(f"{conf['namespace']}:*")
        immortal = [
            key
            for key in keys
            if not key.endswith(queues)
            and not leftovers.holds_waiting_jobs(key)
            and client.ttl(key) == -1
        ]
        client.flushall()
        assert not immortal, "only queues may last for ever"


@pytest.fixture
def database(conf, kind, postgres_server):
    """The URL of the application's database, which is the broker or else the outbox.

    Name this fixture before those that use `conf`.
    """
    if kind != "postgres":
        conf["outbox_url"] = postgres_server.url
    return conf.get("outbox_url", conf["broker_url"])


@pytest.fixture
async def connect(database):
    async with contextlib.AsyncExitStack() as stack:

        async def connect(**options):
            connection = await asyncpg.connect(database, statement_cache_size=0, **options)
            stack.push_async_callback(connection.close)
            return connection

        yield connect


@pytest.fixture
async def db(connect):
    """The application's connection."""
    return await connect()


@pytest.fixture
async def proxy(conf):
    """Put a proxy before the broker. Name this fixture before those that use `conf`."""
    async with Proxy(conf["broker_url"]) as proxy:
        conf["broker_url"] = proxy.url
        yield proxy


@pytest.fixture
async def make_app(conf):
    apps = []

    def make(**settings):
        # With a timeout, so that a test which fails while a task holds does not hang as well.
        apps.append(App("test", **{"worker_shutdown_timeout": 20} | conf | settings))
        return apps[-1]

    yield make
    for app in apps:
        await app.close()


@pytest.fixture
def app(make_app):
    """An app with no tasks yet."""
    return make_app()


@contextlib.asynccontextmanager
async def _deployed(name, conf):
    module = importlib.import_module(f"tests.support.{name}")
    module.app.conf.update(**vars(Settings(worker_shutdown_timeout=20)) | conf)
    yield module
    await module.app.close()


@pytest.fixture
async def sample(conf):
    """The module of sample tasks, with its app pointed at this test's deployment."""
    async with _deployed("sample", conf) as module:
        yield module


@pytest.fixture
async def cluster(conf):
    """Like `sample`, for the tasks in tests/support/cluster.py."""
    async with _deployed("cluster", conf) as module:
        yield module


@pytest.fixture
async def equipped(conf, log, monkeypatch):
    """Like `sample`, for the tasks in tests/support/equipped.py. Their diary is `log`."""
    monkeypatch.setenv("DIARY", str(log))
    async with _deployed("equipped", conf) as module:
        yield module


@pytest.fixture
async def broker(app):
    return app.backend().broker


@pytest.fixture
async def make_backend(conf):
    backends = []

    def make(**settings):
        backends.append(Backend(Settings(**conf | settings)))
        return backends[-1]

    yield make
    for backend in backends:
        await backend.close()


@pytest.fixture
def start_worker(conf, tmp_path):
    """Start `aqworker run` on the sample tasks. Keywords are settings."""
    workers, numbers = [], itertools.count(1)

    async def start(*arguments, app=processes.SAMPLE, wait=True, env=None, **settings):
        worker = processes.WorkerProcess(
            ["-A", app, "run", *arguments],
            tmp_path / f"worker-{next(numbers)}.log",
            processes.environment(**conf | settings) | (env or {}),
        )
        workers.append(worker)
        if wait:
            await worker.logs("\nready\n")
        return worker

    yield start
    for worker in workers:
        worker.kill()
        print(worker.log[-6000:])  # shown if the test fails


@pytest.fixture
def log(tmp_path):
    """Where sample tasks write a line when they start."""
    return tmp_path / "started.log"


@pytest.fixture
def gate(tmp_path):
    """Sample tasks that hold do so until this file exists."""
    return tmp_path / "gate"


@pytest.fixture
def admin(app):
    """Remote control from an app with another name and no tasks."""
    return Admin(app.control)


@pytest.fixture
def cli(conf, tmp_path):
    """Run `aqworker` to its end, and check its exit status."""

    async def run(*arguments, status=0, stdin=""):
        env = processes.environment(**conf)
        done = await processes.run(
            processes.COMMAND, *arguments, cwd=tmp_path, env=env, stdin=stdin
        )
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def double(app):
    @app.task
    async def double(x: int) -> int:
        return 2 * x

    return double


@pytest.fixture
def echo(app):
    @app.task(name="echo")
    async def echo(value):
        return value

    return echo


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(app, ran):
    """A task that adds its argument to `ran`."""

    @app.task
    async def note(name: str) -> str:
        ran.append(name)
        return name

    return note
