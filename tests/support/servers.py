"""Private Redis and RabbitMQ servers on loopback, for tests and benchmarks."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

_NO_SPINNING = "+sbwt none +sbwtdcpu none +sbwtdio none"


class MissingProgram(Exception):
    def __init__(self, program):
        super().__init__(
            f"{program} is not installed. Get it with `sudo apt-get install {program}` "
            f"or `brew install {program.removesuffix('-server')}`"
        )


def free_port():
    """Pick below the ephemeral range, so that no outgoing connection takes it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


class Server:
    def __init__(self, folder):
        self.folder = Path(folder)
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

    def restart(self):
        self.kill()
        self.start()

    def _launch(self, command, greeting, is_ready, env=None):
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env=env,
                start_new_session=True,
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
    def __init__(self, folder, *options):
        super().__init__(folder)
        self.program = shutil.which("redis-server")
        if self.program is None:
            raise MissingProgram("redis-server")
        self.options = options
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        address = ["--bind", "127.0.0.1", "--port", self.port]
        self._launch(
            [self.program, *address, "--save", "", *self.options],
            b"PING\r\n",
            lambda reply: reply.startswith((b"+PONG", b"-NOAUTH")),
        )


class RabbitServer(Server):
    def __init__(self, folder, **config):
        super().__init__(folder)
        # Debian's wrapper on the PATH switches user, and would use the system's node.
        path = os.pathsep.join(["/usr/lib/rabbitmq/bin", os.environ.get("PATH", "")])
        self.program = shutil.which("rabbitmq-server", path=path)
        if self.program is None:
            raise MissingProgram("rabbitmq-server")
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        self._epmd = None
        (self.folder / "rabbitmq.conf").write_text(f"listeners.tcp.1 = 127.0.0.1:{self.port}\n")
        terms = ", ".join(f"{{{name}, {value}}}" for name, value in config.items())
        (self.folder / "advanced.config").write_text(f"[{{rabbit, [{terms}]}}].\n")
        (self.folder / "enabled_plugins").write_text("[].\n")
        (self.folder / "rabbitmq-env.conf").touch()
        loopback = "-kernel inet_dist_use_interface {127,0,0,1}"
        self.env = os.environ | {
            "HOME": str(self.folder),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(free_port()),
            "RABBITMQ_NODENAME": f"aq{self.port}@localhost",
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

    def start(self):
        if self._epmd is None:  # Erlang would start one that outlives the server
            self._epmd = subprocess.Popen(["epmd"], env=self.env, stderr=subprocess.DEVNULL)
        self._launch([self.program], b"AMQP\0\0\x09\x01", bool, self.env)

    def ctl(self, *arguments):
        command = [Path(self.program).with_name("rabbitmqctl"), "--quiet", *arguments]
        return subprocess.run(
            command, env=self.env, check=True, capture_output=True, text=True
        ).stdout

    def __exit__(self, *exc_info):
        self.kill()
        if self._epmd is not None:
            self._epmd.kill()
            self._epmd.wait()
