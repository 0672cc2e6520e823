"""Private PostgreSQL and PgBouncer servers on loopback, for tests and benchmarks."""

import contextlib
import os
import pwd
import secrets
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
_ACCESS = """
host all +with_password 127.0.0.1/32 scram-sha-256
host all all 127.0.0.1/32 trust
host replication all 127.0.0.1/32 trust
local all all trust
"""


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

    def url_of(self, database, login="postgres"):
        return f"postgresql://{login}@127.0.0.1:{self.port}/{database}"

    def _run(self, *command):
        subprocess.run(command, check=True, capture_output=True, cwd=self.home, **self.identity)

    def _serve(self, *command):
        def is_ready(reply):
            return reply.startswith(b"R") and b"FATAL" not in reply

        self._launch(command, _GREETING, is_ready, cwd=self.home, **self.identity)


class PostgresServer(_Unprivileged):
    """Keywords are the server's settings."""

    def __init__(self, folder, *, tls=None, standby_of=None, **settings):
        self.program, self._initdb = _find("postgres", "postgresql"), _find("initdb", "postgresql")
        super().__init__(folder)
        self.data = self.home / "data"
        self.settings = {"max_connections": 300} | settings
        self._primary = standby_of
        if tls:
            for name, file in {"ssl_cert_file": tls.cert, "ssl_key_file": tls.key}.items():
                self.settings |= {"ssl": "on", name: (copy := Path(shutil.copy(file, self.home)))}
                copy.chmod(0o600)
                os.chown(copy, self.home.stat().st_uid, -1)

    @property
    def psql(self):
        return _find("psql", "postgresql")

    def new_database(self):
        """Return the name of an empty database."""
        self.call(f"CREATE DATABASE {(name := f'd{secrets.token_hex(6)}')}")
        return name

    def new_role(self, options="", password=None):
        """Return the name of a role that may log in, and has no other right."""
        if password:
            with contextlib.suppress(psycopg.errors.DuplicateObject):
                self.call("CREATE ROLE with_password")
            options += f" PASSWORD '{password}' IN ROLE with_password"
        self.call(f"CREATE ROLE {(name := f'r{secrets.token_hex(6)}')} LOGIN {options}")
        return name

    def start(self):
        if not self.data.exists() and self._primary:
            backup = _find("pg_basebackup", "postgresql")
            self._run(backup, "-d", self._primary.url, "-D", self.data, "-RN", "-c", "fast")
        elif not self.data.exists():
            options = ["--username=postgres", "--encoding=UTF8", "--no-locale", "--no-sync"]
            self._run(self._initdb, *options, self.data)
            (self.data / "pg_hba.conf").write_text(_ACCESS)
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
