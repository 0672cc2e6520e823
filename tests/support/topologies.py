"""Groups of private servers, on the brokers' own clustering. With `tls`, clients must use it."""

import contextlib
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

from redis.crc import key_slot

from tests.support.servers import RabbitServer, RedisServer, free_port

_PROMPT_REPLICATION = ("--repl-diskless-sync-delay", 0, "--repl-ping-replica-period", 1)


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the servers did not settle"
        time.sleep(0.05)


class Group:
    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()


def _url(scheme, servers, tls, path=""):
    hosts = ",".join(f"127.0.0.1:{_port(each)}" for each in servers)
    query = f"?ssl_ca_certs={tls.authority}" if tls else ""
    return f"redis{'s' * bool(tls)}+{scheme}://{hosts}{path}{query}"


def _port(server):
    return server.tls_port or server.port


def _is_in_step(replica):
    return replica.call("INFO", "replication").get("master_link_status") == "up"


class _Sentinel(RedisServer):
    def command(self):
        address = ["--bind", "127.0.0.1", "--port", self.port]
        return [self.program, self.folder / "sentinel.conf", "--sentinel", *address]


class Sentinels(Group):
    """A primary, its replicas, and three sentinels."""

    def __init__(self, folder, replicas=2, tls=None):
        options = (*_PROMPT_REPLICATION, *(("--tls-replication", "yes") if tls else ()))
        first = RedisServer(folder / "0", *options, tls=tls)
        follow = ("--replicaof", "127.0.0.1", _port(first))
        others = [
            RedisServer(folder / f"{n + 1}", *options, *follow, tls=tls) for n in range(replicas)
        ]
        self.nodes = [first, *others]
        self.sentinels = [_Sentinel(folder / f"s{n}", *options, tls=tls) for n in range(3)]
        for sentinel in self.sentinels:
            (sentinel.folder / "sentinel.conf").write_text(
                f"sentinel monitor main 127.0.0.1 {_port(first)} 2\n"
                "sentinel down-after-milliseconds main 1000\n"
                "sentinel failover-timeout main 3000\n"
            )
        self.url = _url("sentinel", self.sentinels, tls, "/main")

    @property
    def primary(self):
        live = next(each for each in self.sentinels if each.process)
        _, port = live.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")
        return next(node for node in self.nodes if _port(node) == int(port))

    def _start(self, stack):
        for node in self.nodes:
            stack.enter_context(node)
        wait_for(lambda: all(map(_is_in_step, self.nodes[1:])))
        for sentinel in self.sentinels:
            stack.enter_context(sentinel)

        def knows_all(sentinel):
            main = sentinel.call("INFO", "sentinel")["master0"]
            return (main["slaves"], main["sentinels"]) == (len(self.nodes) - 1, 3)

        wait_for(lambda: all(map(knows_all, self.sentinels)))


class RedisCluster(Group):
    """Three primaries, each with a replica if asked."""

    def __init__(self, folder, replicas=False, tls=None):
        options = (
            "--cluster-enabled",
            "yes",
            "--cluster-node-timeout",
            1500 if replicas else 15_000,
        )
        options += (*_PROMPT_REPLICATION, "--cluster-replica-validity-factor", 0)
        options += ("--tls-cluster", "yes", "--tls-replication", "yes") if tls else ()
        self._buses = [free_port() for _ in range(6 if replicas else 3)]
        self.nodes = [
            RedisServer(folder / str(bus), *options, "--cluster-port", bus, tls=tls)
            for bus in self._buses
        ]
        self.url = _url("cluster", self.nodes[:3], tls)

    def owner(self, key):
        live = next(node for node in self.nodes if node.process)
        slot, ranges = key_slot(key.encode()), live.call("CLUSTER", "SLOTS")
        (port,) = [each[2][1] for each in ranges if each[0] <= slot <= each[1]]
        return next(node for node in self.nodes if port in (node.port, node.tls_port))

    def _start(self, stack):
        first = self.nodes[0]
        for node, bus in zip(self.nodes, self._buses, strict=True):
            stack.enter_context(node)
            first.call("CLUSTER", "MEET", "127.0.0.1", _port(node), bus)
        for index, node in enumerate(self.nodes[:3]):
            node.call("CLUSTER", "ADDSLOTS", *range(index * 5462, min((index + 1) * 5462, 16_384)))
        wait_for(lambda: all(self._sees_all(node) for node in self.nodes))
        for primary, replica in zip(self.nodes, self.nodes[3:], strict=False):
            replica.call("CLUSTER", "REPLICATE", primary.call("CLUSTER", "MYID"))
        wait_for(lambda: all(map(_is_in_step, self.nodes[3:])))
        wait_for(
            lambda: all(
                node.call("CLUSTER", "NODES").count("slave") == len(self.nodes) - 3
                for node in self.nodes
            )
        )

    def _sees_all(self, node):
        return "cluster_state:ok" in node.call("CLUSTER", "INFO") and (
            node.call("CLUSTER", "NODES").count(" connected") == len(self.nodes)
        )


class RabbitCluster(Group):
    def __init__(self, folder, tls=None):
        self.nodes = first, *others = [RabbitServer(folder / str(n), tls=tls) for n in range(3)]
        cookie = secrets.token_hex()
        for node in self.nodes:
            (node.folder / ".erlang.cookie").touch(0o600)
            (node.folder / ".erlang.cookie").write_text(cookie)
        for node in others:
            node.share_epmd_of(first)
            node.configure(
                "cluster_formation.peer_discovery_backend = classic_config",
                f"cluster_formation.classic_config.nodes.1 = {first.name}",
            )
        scheme, query = ("amqps", f"?cafile={tls.authority}") if tls else ("amqp", "")
        self.urls = [f"{scheme}://guest:guest@127.0.0.1:{_port(n)}//{query}" for n in self.nodes]

    @property
    def holds_delays_for_a_dead_node(self):
        """On 3.10, a delay queue can go on trying the leader that it first knew of."""
        live = next(node for node in self.nodes if node.process)
        return live.ctl("version").startswith("3.")

    def leader(self, queue):
        live = next(node for node in self.nodes if node.process)
        leaders = dict(
            line.split()
            for line in live.ctl("list_queues", "name", "leader").splitlines()
            if len(line.split()) == 2
        )
        return next(node for node in self.nodes if node.name == leaders[queue])

    def _start(self, stack):
        for node in self.nodes:
            stack.push(node)
        self.nodes[0].start()
        with ThreadPoolExecutor() as threads:
            list(threads.map(RabbitServer.start, self.nodes[1:]))
