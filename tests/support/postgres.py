"""Private PostgreSQL and PgBouncer servers on loopback, for tests and benchmarks."""

import contextlib
import os
import pwd
import shutil
import signal
import struct
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from tests.support.servers import MissingProgram, Server

_LOGIN = b"user\0postgres\0database\0postgres\0\0"
_GREETING = struct.pack("!ii", 8 + len(_LOGIN), 3 << 16) + _LOGIN


def _find(name, package):
    """Debian keeps the server's programs off the PATH, in a folder for each version."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: float(p.parent.name))
    path = [os.environ.get("PATH", ""), *map(str, reversed(debian)), "/usr/sbin"]
    if (program := shutil.which(name, path=os.pathsep.join(path))) is None:
        raise MissingProgram(package)
    return program


class _Unprivileged(Server):
    """Neither program runs as root, and another user cannot enter pytest's folders."""

    def __init__(self, folder):
        super().__init__(folder)
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.home = Path(tempfile.mkdtemp(prefix="aqworker-postgres-"))
        self.identity = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.identity = {"user": nobody.pw_uid, "group": nobody.pw_gid}
            os.chown(self.home, nobody.pw_uid, nobody.pw_gid)

    def __exit__(self, *exc_info):
        super().__exit__()
        shutil.rmtree(self.home)

    def call(self, statement, *values, database="postgres"):
        """Run a statement as the superuser, and return its rows, if it has any."""
        with psycopg.connect(self.url, dbname=database, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def _serve(self, *command):
        def is_ready(reply):
            return reply.startswith(b"R") and b"FATAL" not in reply

        self._launch(command, _GREETING, is_ready, cwd=self.home, **self.identity)


class PostgresServer(_Unprivileged):
    """Keywords are the server's settings. Without fsync, it still survives being killed."""

    def __init__(self, folder, **settings):
        self.program, self._initdb = _find("postgres", "postgresql"), _find("initdb", "postgresql")
        super().__init__(folder)
        self.data = self.home / "data"
        self.settings = {"fsync": "off", "max_connections": 300} | settings

    def start(self):
        if not self.data.exists():
            options = ["--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-locale"]
            command = [self._initdb, *options, "--no-sync", self.data]
            subprocess.run(command, check=True, capture_output=True, cwd=self.home, **self.identity)
        place = {"listen_addresses": "127.0.0.1", "port": self.port}
        settings = place | {"unix_socket_directories": self.home} | self.settings
        options = [f"--{name}={value}" for name, value in settings.items()]
        self._serve(self.program, "-D", self.data, *options)

    def kill(self):
        """A crash, as far as the data goes. Unlike SIGKILL, it leaves no shared memory behind."""
        if self.process is not None:
            self.signal(signal.SIGCONT)
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()
            self.process = None

    def signal(self, signum):
        """Each of the server's processes leads a group of its own."""
        with contextlib.suppress(psutil.NoSuchProcess):
            server = psutil.Process(self.process.pid)
            for process in (server, *server.children()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signum)


class PgBouncer(_Unprivileged):
    """In transaction mode, and otherwise as it comes. Keywords are its settings."""

    def __init__(self, folder, server, **settings):
        self.program = _find("pgbouncer", "pgbouncer")
        super().__init__(folder)
        (self.home / "users.txt").write_text('"postgres" ""\n')
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "trust",
            "auth_file": self.home / "users.txt",
            "pool_mode": "transaction",
            "max_client_conn": 500,
        } | settings
        lines = ["[databases]", f"* = host=127.0.0.1 port={server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.home / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def start(self):
        self._serve(self.program, self.home / "pgbouncer.ini")
