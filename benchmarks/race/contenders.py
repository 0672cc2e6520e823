"""Who takes part, and how each starts one worker. Their code is in benchmarks/contenders."""

import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parents[1] / "contenders"
_ENVIRONMENTS = FOLDER.with_name(".peers")


class Contender(NamedTuple):
    name: str
    packages: str = ""
    """What to install into an environment of its own. Without any, it runs in this one."""
    worker: str = "python on_{name}.py work"
    scale: float = 1
    """How many times the usual number of tasks it gets, so that its turn is long enough to time."""
    unsettled: str = ""
    """On PostgreSQL, the rows of the jobs whose acknowledgement has not committed yet."""
    source: str = ""
    """A folder to import it from, in place of the version that is installed."""

    @property
    def programs(self):
        return _ENVIRONMENTS / self.name / "bin" if self.packages else Path(sys.executable).parent

    def share(self, tasks):
        return round(tasks * self.scale)

    def scaled(self, factor):
        return self._replace(scale=self.scale * factor)

    def with_options(self, options):
        return self._replace(worker=f"{self.worker} {options}")

    def install(self):
        """Return its name and version."""
        if not self.packages:
            return self.name
        packages, stamp = self.packages.split(), self.programs.with_name("packages.txt")
        if not stamp.exists() or stamp.read_text() != self.packages:
            venv.create(self.programs.parent, with_pip=True, symlinks=True)
            subprocess.run([self.programs / "pip", "install", "--quiet", *packages], check=True)
            stamp.write_text(self.packages)
        query = f"from importlib.metadata import version; print(version({packages[0]!r}))"
        version = subprocess.check_output([self.programs / "python", "-c", query], text=True)
        return f"{self.name} {version.strip()}"


AQWORKER = Contender("aqworker", worker="aqworker -A on_aqworker run", scale=10)
BARE = Contender("bare", scale=30)
_CELERY = (
    "celery -A on_celery worker -l error --without-mingle --without-gossip --without-heartbeat"
)
CELERY = Contender("celery", "celery redis hiredis packaging", f"{_CELERY} -P solo")
PREFORK = CELERY._replace(worker=f"{_CELERY} -P prefork -c 2")
DRAMATIQ = Contender(
    "dramatiq", "dramatiq redis hiredis pika", "dramatiq on_dramatiq --processes 1 --threads 1"
)
TASKIQ = Contender(
    "taskiq",
    "taskiq taskiq-redis taskiq-aio-pika hiredis uvloop",
    "taskiq worker on_taskiq:broker --workers 1 --max-async-tasks 100 --max-prefetch 100"
    " --log-level ERROR",
)
ARQ = Contender("arq", "arq hiredis uvloop")
SAQ = Contender("saq", "saq redis hiredis uvloop typing_extensions")
STREAQ = Contender("streaq", "streaq uvloop")
DOCKET = Contender("docket", "pydocket hiredis uvloop")
ON_RABBITMQ = (CELERY, DRAMATIQ, TASKIQ)
ON_REDIS = (*ON_RABBITMQ, ARQ, SAQ, STREAQ, DOCKET)
# At a distance, a peer needs more tasks under way to hide its round trips. Celery and arq take one
# task at a time whatever their settings, and so get few.
ON_DISTANT_REDIS = (
    CELERY.scaled(0.03),
    DRAMATIQ.with_options("--threads 32"),
    TASKIQ,
    ARQ.with_options(500).scaled(0.02),
    SAQ.with_options(100).scaled(0.3),
    STREAQ.with_options(200).scaled(0.2),
    DOCKET.with_options(500).scaled(0.3),
)
AQWORKER_ON_POSTGRES = AQWORKER._replace(unsettled="aqworker.messages")
BARE_ON_POSTGRES = BARE._replace(unsettled="bare_jobs")
PGQUEUER = Contender("pgqueuer", "pgqueuer asyncpg uvloop", unsettled="pgqueuer")
PROCRASTINATE = Contender(
    "procrastinate",
    "procrastinate psycopg[binary,pool] uvloop",
    unsettled="procrastinate_jobs WHERE status IN ('todo', 'doing')",
)
DBOS = Contender("dbos", "dbos uvloop", unsettled="dbos.workflow_status WHERE status <> 'SUCCESS'")


def variables(url):
    """The settings that a peer takes only from its environment."""
    return {"dramatiq_queue_prefetch": "1000" if url.startswith("redis") else "200"}
