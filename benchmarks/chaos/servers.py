"""The servers as they come: given an address and a folder, and no other setting."""

import signal
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.postgres import PostgresServer
from tests.support.servers import RabbitServer, RedisServer

BROKERS = ("redis", "amqp", "postgres", "sqlite")
SET_UPS = (*BROKERS, "redis+aof")


class StockRedis(RedisServer):
    """It saves snapshots, and has no append-only file. So it survives a restart, but not a kill."""

    def command(self):
        return [self.program, "--bind", "127.0.0.1", "--port", self.port]

    def shut_down(self):
        self.process.terminate()
        self.process.wait()
        self.kill()


class StockRabbit(RabbitServer):
    def __init__(self, folder):
        super().__init__(folder)
        (self.folder / "advanced.config").write_text("[].\n")


class StockPostgres(PostgresServer):
    def __init__(self, folder):
        super().__init__(folder)
        self.settings = {}

    def shut_down(self):
        """As for an upgrade: it tells each client that it is shutting down."""
        self.process.send_signal(signal.SIGINT)
        self.process.wait()
        self.kill()


@dataclass
class Site:
    """One set-up's servers. PostgreSQL is always there, since it holds the application's orders."""

    postgres: StockPostgres
    redis: StockRedis | None = None
    rabbit: RabbitServer | None = None
    """None too if the run has borrowed one, which it then leaves alone."""
    file: Path | None = None
    urls: dict[str, str] = field(default_factory=dict)


def start_site(set_up, folder, stack, borrowed_rabbit=None):
    site = Site(stack.enter_context(StockPostgres(folder / "postgres")))
    if set_up == "postgres":
        site.urls["broker_url"] = site.postgres.url
        return site
    site.urls["outbox_url"] = site.postgres.url
    if set_up == "sqlite":
        site.file = folder / "queue.db"
        site.urls["broker_url"] = f"sqlite:///{site.file}"
        return site
    options = ("--appendonly", "yes", "--appendfsync", "always") if set_up == "redis+aof" else ()
    site.redis = stack.enter_context(StockRedis(folder / "redis", *options))
    site.urls["store_url" if set_up == "amqp" else "broker_url"] = site.redis.url
    if set_up == "amqp":
        if borrowed_rabbit is None:
            site.rabbit = stack.enter_context(StockRabbit(folder / "rabbitmq"))
        site.urls["broker_url"] = (borrowed_rabbit or site.rabbit).url
    return site
