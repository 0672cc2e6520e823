"""What hosted services do, on private servers that are set up to do the same."""

import asyncio
import contextlib
import importlib
import os

import pytest
import redis

from aqworker import App, BrokerUnavailable, EnqueueFailed, ImproperlyConfigured, TaskFailed
from aqworker.config.urls import parse_url
from aqworker.drivers.redis.connection import Dialer, connect, dialer, single
from aqworker.worker.suspects import SUSPECT_AFTER
from tests.support.servers import free_port
from tests.support.waiting import until

TASKS = """
import ctypes, os, pathlib
from redis.credentials import CredentialProvider
from aqworker import App

class FromFile(CredentialProvider):
    def get_credentials(self):
        return "shop", pathlib.Path("password").read_text()

app = App("shop", broker_credentials=FromFile())

@app.task(name="echo")
async def echo(number: int) -> int:
    return number

@app.task(name="send_from_pool")
def send_from_pool(number: int) -> str:
    return echo.enqueue_sync(number).id

@app.task(name="send_if_isolated")
async def send_if_isolated(parent_of_workers: int) -> str:
    if os.getppid() == parent_of_workers:
        os._exit(1)
    return (await echo.enqueue(os.getppid())).id

@app.task(name="keep_gil")
async def keep_gil() -> None:
    pathlib.Path("has_gil").touch()
    ctypes.PyDLL(None).open(b"fifo", os.O_RDONLY)
"""


class Rotation:
    """A Redis whose user `shop` has one password at a time, which a file tells."""

    def __init__(self, server, file):
        self.server, self._file, self._count = server, file, 0
        server.call("ACL", "SETUSER", "shop", "on", "~*", "&*", "+@all")
        self.rotate()

    def provide(self):
        return "shop", self._file.read_text()

    def rotate(self, tell=True):
        self._count += 1
        if tell:
            self._file.with_suffix(".new").write_text(f"hunter{self._count}")
            self._file.with_suffix(".new").replace(self._file)
        self.server.call("ACL", "SETUSER", "shop", "resetpass", f">hunter{self._count}")
        self.server.call("CLIENT", "KILL", "USER", "shop")

    def live_workers(self):
        """Only a liveness process subscribes to these channels."""
        return self.server.call("PUBSUB", "CHANNELS", "*:alive:*")


@pytest.fixture
def rotation(own_redis, tmp_path):
    (tmp_path / "shop.py").write_text(TASKS)
    return Rotation(own_redis(), tmp_path / "password")


@pytest.fixture
def start(rotation, start_worker):
    url = rotation.server.url
    return lambda **settings: start_worker("-c", 1, app="shop", broker_url=url, **settings)


@pytest.mark.on("redis")
async def test_a_sender_a_worker_and_its_children_reconnect_with_a_new_password(
    rotation, start, make_app
):
    worker = await start()
    app = make_app(broker_url=rotation.server.url, broker_credentials=rotation.provide)
    for number in range(3):
        job = await app.send("send_from_pool", [number])
        assert await app.job(await job.result(30)).result(30) == number
        rotation.rotate()
        await until(rotation.live_workers)
    assert worker.alive
    assert "hunter" not in worker.log + str(await until(app.control.inspect().conf))


@pytest.mark.on("redis")
async def test_a_task_that_runs_in_isolation_has_the_provider_too(rotation, start, make_app):
    app = make_app(broker_url=rotation.server.url, broker_credentials=rotation.provide)
    job = await app.send("send_if_isolated", [os.getpid()])
    for _ in range(SUSPECT_AFTER):
        await (await start(wait=False)).exit_status(40)
    rotation.rotate()
    worker = await start()
    assert await app.job(await job.result(30)).result(30) == worker.pid


@pytest.mark.on("redis")
async def test_the_liveness_process_gets_a_new_password_while_the_worker_keeps_the_gil(
    rotation, start, make_app, tmp_path
):
    os.mkfifo(tmp_path / "fifo")
    await start()
    app = make_app(broker_url=rotation.server.url)
    job = await app.send("keep_gil")
    await until((tmp_path / "has_gil").exists)
    leases = f"{app.conf.namespace}:{{default}}:inline:leases"
    rotation.rotate()
    (before,) = rotation.server.call("HVALS", leases)
    await until(lambda: rotation.server.call("HVALS", leases) != [before])
    await until(rotation.live_workers)
    (tmp_path / "fifo").write_text("")
    await job.result(30)


@pytest.mark.slow
async def test_a_pool_task_that_sends_is_told_if_its_process_lacks_the_provider(
    rotation, tmp_path, monkeypatch
):
    (tmp_path / "bare.py").write_text(TASKS.replace(", broker_credentials=FromFile()", ""))
    monkeypatch.syspath_prepend(tmp_path)
    bare = importlib.import_module("bare")
    bare.app.conf.update(broker_url=rotation.server.url, broker_credentials=rotation.provide)
    async with bare.app, bare.app.worker():
        with pytest.raises(TaskFailed, match="lacks the worker's credential provider"):
            await (await bare.send_from_pool.enqueue(1)).result(30)


@pytest.mark.slow
async def test_every_connection_logs_in_again_without_being_closed(own_redis, monkeypatch):
    monkeypatch.setattr(dialer, "LOGIN_INTERVAL", 0.5)
    server, login = own_redis(), ["old", "pw"]
    for user in ("old", "new"):
        server.call("ACL", "SETUSER", user, "on", ">pw", "~*", "&*", "+@all")

    def connections_of(user):
        return {each["id"] for each in server.call("CLIENT LIST") if each["user"] == user}

    app = App(broker=server.url, broker_credentials=lambda: tuple(login))
    task = app.task(len, name="len", executor="thread")
    async with app, app.worker():
        assert await (await task.enqueue("a")).result(20) == 1
        before, login[0] = connections_of("old"), "new"
        await until(lambda: not connections_of("old"))
        assert before <= connections_of("new")
        assert await (await task.enqueue("ab")).result(20) == 2


@pytest.mark.slow
async def test_a_provider_that_fails_or_lags_is_an_outage_that_passes(rotation, caplog):
    asked, failure = [], []

    def provide():
        asked.append(1)
        if failure:
            raise failure[0]
        return rotation.provide()

    app = App(broker=rotation.server.url, broker_credentials=provide)
    task = app.task(len, name="len", executor="thread")

    async def end_earlier_calls():
        """An enqueue would share a call of the provider that the worker has under way."""
        with contextlib.suppress(BrokerUnavailable):
            await app.conf.broker_credentials.fetch()

    async with app, app.worker():
        rotation.rotate(tell=False)
        await until(lambda: "refused the login from" in caplog.text)
        with pytest.raises(EnqueueFailed, match=r"refused the login from .*provide"):
            await task.enqueue("a")
        failure.append(OSError("hunter2"))
        await end_earlier_calls()
        with pytest.raises(EnqueueFailed, match="provide raised OSError") as caught:
            await task.enqueue("a")
        assert not caught.value.outcome_unknown
        rotation.rotate()
        failure.clear()
        await end_earlier_calls()
        assert await (await task.enqueue("abc")).result(20) == 3


async def test_a_server_that_withholds_its_administration_runs_tasks(own_redis):
    withheld = ("CONFIG", "CLIENT", "INFO", "WAIT", "COMMAND", "HELLO", "SCRIPT")
    options = [word for name in withheld for word in ("--rename-command", name, "")]
    server = own_redis(*options, "--requirepass", "pw")
    app = App(broker=server.url, broker_credentials=lambda: "pw")
    task = app.task(len, name="len", executor="thread")
    async with app, app.worker():
        assert await (await task.enqueue("abc")).result(20) == 3


@pytest.mark.parametrize("allow_eviction", [False, True])
async def test_a_worker_names_the_version_that_it_needs_of_a_server_that_is_too_old(
    own_redis, monkeypatch, allow_eviction
):
    server = own_redis("--maxmemory-policy", "volatile-lru")
    runs = server.call("INFO", "server")["redis_version"].rpartition(".")[0]
    monkeypatch.setattr(single, "_OLDEST_VERSION", (99, 0))
    app = App(broker=server.url, broker_allow_eviction=allow_eviction)
    with pytest.raises(ImproperlyConfigured, match=rf"runs Redis {runs}, .* Redis 6\.2 or later"):
        async with app.worker():
            pass


@pytest.mark.parametrize("enforces_slots", [False, True])
async def test_one_address_that_enforces_slots_is_noticed_at_the_first_reply(
    own_redis, enforces_slots
):
    options = ("--cluster-enabled", "yes", "--cluster-port", free_port())
    server = own_redis(*options * enforces_slots)
    redis = connect(Dialer(parse_url(server.url)), "aq", 5)
    await redis.call("PING")
    assert redis.sharded is enforces_slots
    await redis.close()


async def test_an_address_remap_that_could_have_no_effect_is_refused(own_redis):
    with pytest.raises(ImproperlyConfigured, match="redis_address_remap needs"):
        await App(broker=own_redis().url, redis_address_remap=asyncio.run).__aenter__()


async def test_a_large_message_leaves_when_no_further_connection_can_be_opened(own_redis):
    server = own_redis()
    async with App(broker=server.url) as app:
        with redis.Redis.from_url(server.url) as admin:
            admin.config_set("maxclients", len(admin.client_list()))
            await asyncio.gather(app.send("large", ["x" * 2**21]), app.send("small"))
            assert admin.xlen("aq:{default}:inline") == 2


async def test_an_error_about_an_option_shows_no_part_of_a_password():
    app = App(broker="redis://127.0.0.1:1?password=abc&tail=1")
    with pytest.raises(ImproperlyConfigured, match="does not apply") as caught:
        await app.send("any")
    assert "tail" not in str(caught.value)
