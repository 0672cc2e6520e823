"""Private Redis and RabbitMQ servers on loopback, for tests and benchmarks."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import time
import weakref
from pathlib import Path
from typing import ClassVar

import redis

_NO_SPINNING = "+sbwt none +sbwtdcpu none +sbwtdio none"


class MissingProgram(Exception):
    def __init__(self, program):
        super().__init__(
            f"{program} is not installed. Get it with `sudo apt-get install {program}` "
            f"or `brew install {program.removesuffix('-server')}`"
        )


def free_port():
    """Pick below the ephemeral range, so that no outgoing connection takes it meanwhile.

    The process keeps the UDP port of the same number, so that no other call picks it too.
    """
    while True:
        address = "127.0.0.1", random.SystemRandom().randrange(15_000, 32_000)
        with (
            socket.socket() as probe,
            socket.socket(type=socket.SOCK_DGRAM) as claim,
            contextlib.suppress(OSError),
        ):
            probe.bind(address)
            claim.bind(address)
            claim.detach()
            return address[1]


class Server:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.kill()

    def kill(self):
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None
            while self._reply_to(b"") is not None:
                time.sleep(0.01)

    def signal(self, signum):
        os.killpg(self.process.pid, signum)

    def restart(self):
        self.kill()
        self.start()

    def _launch(self, command, greeting, is_ready, env=None, **options):
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                start_new_session=True,
                **{"cwd": self.folder} | options,
            )
        deadline = time.monotonic() + 90
        while not is_ready(self._reply_to(greeting) or b""):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.02)

    def _reply_to(self, greeting):
        """Return None if nothing listens."""
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
                connection.sendall(greeting)
                return connection.recv(100) if greeting else b""
        except OSError:
            return None


class RedisServer(Server):
    """Runs the program that REDIS_SERVER names, such as valkey-server, or else redis-server."""

    def __init__(self, folder, *options, tls=None):
        super().__init__(folder)
        self.program = shutil.which(name := os.environ.get("REDIS_SERVER", "redis-server"))
        if self.program is None:
            raise MissingProgram(name)
        self.program = Path(self.program).absolute()
        self.options = options
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.tls_port = tls and free_port()
        if tls:
            self.options += ("--tls-port", self.tls_port, "--tls-auth-clients", "no")
            self.options += ("--tls-cert-file", tls.cert, "--tls-key-file", tls.key)
            self.options += ("--tls-ca-cert-file", tls.authority)

    def command(self):
        return [self.program, "--bind", "127.0.0.1", "--port", self.port, "--save", ""]

    def client(self):
        return redis.Redis("127.0.0.1", self.port, protocol=2, decode_responses=True)

    def call(self, *command):
        with self.client() as client:
            return client.execute_command(*command)

    def start(self):
        self._launch(
            [*self.command(), *self.options],
            b"PING\r\n",
            lambda reply: reply.startswith((b"+PONG", b"-NOAUTH")),
        )


class SlottedRedis(RedisServer):
    """Like Redis Enterprise: one address and no CLUSTER commands, but it enforces hash slots."""

    def __init__(self, folder, *options, tls=None):
        cluster = ("--cluster-enabled", "yes", "--cluster-port", free_port())
        super().__init__(folder, *cluster, *options, tls=tls)

    def start(self):
        super().start()
        if "cluster_slots_assigned:0" in self.call("CLUSTER", "INFO"):
            self.call("CLUSTER", "ADDSLOTS", *range(16_384))
        deadline = time.monotonic() + 60
        while "cluster_state:ok" not in self.call("CLUSTER", "INFO"):
            assert time.monotonic() < deadline, "the node did not take its slots"
            time.sleep(0.05)
        self.call("ACL", "SETUSER", "default", "-cluster")


class RabbitServer(Server):
    started: ClassVar = weakref.WeakSet()
    """Every one that this process has started. Those with no `process` have ended."""

    def __init__(self, folder, tls=None, **config):
        super().__init__(folder)
        # Debian's wrapper on the PATH switches user, and would use the system's node.
        path = os.pathsep.join(["/usr/lib/rabbitmq/bin", os.environ.get("PATH", "")])
        self.program = shutil.which("rabbitmq-server", path=path)
        if self.program is None:
            raise MissingProgram("rabbitmq-server")
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        self._epmd, self._needs_epmd = None, True
        self.name = f"aq{self.port}@localhost"
        self.tls_port = tls and free_port()
        self.configure(f"listeners.tcp.1 = 127.0.0.1:{self.port}")
        if tls:
            self.configure(
                f"listeners.ssl.1 = 127.0.0.1:{self.tls_port}",
                f"ssl_options.certfile = {tls.cert}",
                f"ssl_options.keyfile = {tls.key}",
                f"ssl_options.cacertfile = {tls.authority}",
            )
        # By default, delayed tasks that fall due in a restart or an election wait three minutes.
        config = {"dead_letter_worker_publisher_confirm_timeout": 2000} | config
        terms = ", ".join(f"{{{name}, {value}}}" for name, value in config.items())
        (self.folder / "advanced.config").write_text(f"[{{rabbit, [{terms}]}}].\n")
        (self.folder / "enabled_plugins").write_text("[].\n")
        (self.folder / "rabbitmq-env.conf").touch()
        loopback = "-kernel inet_dist_use_interface {127,0,0,1}"
        self.env = os.environ | {
            "HOME": str(self.folder),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(free_port()),
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_CTL_ERL_ARGS": loopback,
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{loopback} -start_epmd false {_NO_SPINNING}",
        }

    def share_epmd_of(self, other):
        self.env["ERL_EPMD_PORT"], self._needs_epmd = other.env["ERL_EPMD_PORT"], False

    def configure(self, *lines):
        with (self.folder / "rabbitmq.conf").open("a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def start(self):
        if (
            self._epmd is None and self._needs_epmd
        ):  # Erlang would start one that outlives the server
            self._epmd = subprocess.Popen(["epmd"], env=self.env, stderr=subprocess.DEVNULL)
        self._launch([self.program], b"AMQP\0\0\x09\x01", bool, self.env)
        self.started.add(self)

    def ctl(self, *arguments):
        command = [Path(self.program).with_name("rabbitmqctl"), "--quiet", *arguments]
        return subprocess.run(
            command, env=self.env, check=True, capture_output=True, text=True
        ).stdout

    def evaluate(self, erlang):
        """Like `ctl("eval", ...)`, in milliseconds, since no Erlang machine has to start."""
        command = ["erl_call", "-address", f"127.0.0.1:{self.env['RABBITMQ_DIST_PORT']}"]
        command += ["-R", "-timeout", "20", "-e"]
        done = subprocess.run(
            command, input=erlang, env=self.env, check=False, capture_output=True, text=True
        )
        assert done.stdout.startswith("{ok, "), done.stdout + done.stderr
        return done.stdout

    def __exit__(self, *exc_info):
        self.kill()
        if self._epmd is not None:
            self._epmd.kill()
            self._epmd.wait()
