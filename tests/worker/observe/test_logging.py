"""A task's log lines and prints come out the same, and once, wherever it runs."""

import asyncio
import logging
import os
import re
import signal
import sys

import pytest

from aqworker import TaskFailed, current_job
from tests.support import heard, processes
from tests.support.scene import PLACES
from tests.support.waiting import until

pytestmark = pytest.mark.on("redis")

CONFIGURED = """
import logging.config, logging.handlers, queue, subprocess, warnings, atexit

def add_context(record):
    record.seen = "-"
    if record.name.startswith("shop") and record.exc_info:
        seen = request.get(), current_job().id, record.args[1].number, record.order.number
        record.seen = (*seen, record.exc_info[1].args[0], record.made_in)
    return "unwanted" not in str(record.msg)

def make_record(*args, usual=logging.getLogRecordFactory(), **kwargs):
    record = usual(*args, **kwargs)
    record.made_in = request.get()
    return record

logging.setLogRecordFactory(make_record)
logging.config.dictConfig({
    "version": 1,
    "formatters": {"own": {"format": "own %(task_name)s %(made_in)s %(message)s %(seen)s"}},
    "handlers": {
        "console": {"class": "logging.StreamHandler", "formatter": "own", "filters": [add_context]},
        "audit": {"class": "logging.FileHandler", "filename": "audit.log", "mode": "w"},
    },
    "loggers": {"shop": {}, "audit": {"handlers": ["audit"], "propagate": False}},
    "root": {"handlers": ["console"]},
})
waiting, queued = queue.Queue(), logging.getLogger("queued")
queued.propagate, queued.handlers = False, [logging.handlers.QueueHandler(waiting)]
listener = logging.handlers.QueueListener(waiting, logging.FileHandler("queued.log"))
listener.start()
atexit.register(listener.stop)

@everywhere
def mutter(text: str) -> None:
    logger.warning("unwanted")
    logging.getLogger("audit").warning("audited %s", text)
    queued.warning("queued %s", text)
    warnings.warn("warned " + text)
    print("printed", text, "é")
    print("complained", text, file=sys.stderr)
    subprocess.run(["echo", "echoed", text])
"""


async def test_an_apps_own_set_up_hears_every_executor_alike(scene, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    await scene.start(CONFIGURED)
    await scene.run("mutter", "loop", "early")  # before a suspect's child imports the set-up
    spoke = await scene.run_everywhere("speak")
    failed = await scene.run_everywhere("fail")
    await scene.run_everywhere("mutter")
    assert all(scene.worker.log.count(f"printed {place} é\n") == 1 for place in PLACES)
    log = await scene.stop()

    assert "unwanted" not in log
    for place in PLACES:
        seen = (f"request-{place}", spoke[place], 8, 7, place, f"request-{place}")
        assert log.count(f"said {place}") == 1
        assert f"said {place} to Order(number=8, lock=None) {seen}\nTraceback" in log
        assert log.count(f"[{failed[place]}] became a dead letter") == 1
        assert re.search(rf"own fail_\w+ request-{place} fail_\w+\[{failed[place]}\] became", log)
        assert re.search(rf"own mutter_\w+ none \S+ UserWarning: warned {place}", log)
        assert log.count(f"complained {place}\n") == log.count(f"echoed {place}\n") == 1
    assert log.count("\ntests.support.heard.Declined: the bank said 2\n") == len(PLACES)
    for name, word in ("audit.log", "audited"), ("queued.log", "queued"):
        expected = [f"{word} {place}" for place in ("early", *PLACES)]
        assert sorted(scene.read(name).splitlines()) == sorted(expected)
        assert expected[1] not in log


@pytest.mark.slow
async def test_handlers_that_only_the_worker_has_get_a_childs_whole_record(conf, caplog, tmp_path):
    def by_job(record):
        record.job = current_job().id if record.name == "shop" else None
        return True

    heard.app.conf.update(**conf)
    tasks = heard.app.tasks
    caplog.handler.addFilter(by_job)
    try:
        async with heard.app.worker(worker_concurrency=1):
            spoke = await tasks["speak_process"].enqueue("hello")
            failed = await tasks["fail_process"].enqueue("hello")
            await spoke.result(20)
            with pytest.raises(TaskFailed):
                await failed.result(20)

            revoked = await tasks["exit_on_signal_process"].enqueue(str(tmp_path / "running"))
            await until((tmp_path / "running").exists)
            await revoked.revoke(terminate=True, signal="TERM")
    finally:
        caplog.handler.removeFilter(by_job)
        await heard.app.close()

    said, failure = [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert said.getMessage() == "said hello to Order(number=8, lock=None)"
    assert (said.job, said.task_id, said.order.number) == (spoke.id, spoke.id, 7)
    assert (said.exc_info[0], said.exc_info[1].args) == (KeyError, ("hello",))
    assert said.process != os.getpid()
    assert failure.args == (failed.id, "the bank said 2")
    assert failure.exc_info[0] is heard.Declined
    assert type(failure.exc_info[1].__cause__) is KeyError


EMBEDDED = """
import aqworker, asyncio, logging.config
ours, app = logging.getLogger("aqworker"), aqworker.App("embedded")

def patches():
    return dict(vars(logging.Logger)), type(ours), set(vars(ours))

async def main():
    before = patches()
    assert type(ours) is logging.Logger
    logging.config.dictConfig({"version": 1})
    async with app.worker():
        async with app.worker():
            ours.error("after dictConfig")
        logging.config.fileConfig("log.ini")
        ours.error("after fileConfig")
        logging.config.dictConfig({"version": 1, "loggers": {"aqworker": {"level": "CRITICAL"}}})
        ours.error("below its level")
    assert patches() == before
    await app.close()

asyncio.run(main())
"""


@pytest.mark.slow
async def test_a_worker_is_silenced_only_by_name_and_leaves_logging_as_it_was(conf, tmp_path):
    (tmp_path / "log.ini").write_text(
        "[loggers]\nkeys=root\n[handlers]\nkeys=\n[formatters]\nkeys=\n[logger_root]\nhandlers="
    )
    env = processes.environment(**conf)
    done = await processes.run(sys.executable, "-c", EMBEDDED, cwd=tmp_path, env=env)
    assert done.stderr == "after dictConfig\nafter fileConfig\n"


REDACTING = """
import copy, logging.handlers

class Redact(logging.Filter):
    def __init__(self, word):
        self.word = word

    def filter(self, record):
        record.msg = record.msg.replace(self.word, "***")
        return True

class Reporter(logging.Handler):
    def emit(self, record):
        print("reported", record.getMessage())

def redact_a_copy(record):
    record = copy.copy(record) if sys.version_info >= (3, 12) else record
    record.msg = record.msg.replace("PIN", "***")
    return record

logging.basicConfig(format="own %(message)s")
logger.addFilter(Redact("CARD"))
logger.addHandler(Reporter())
buffered = logging.getLogger("buffered")
buffered.propagate = False
buffered.addHandler(logging.handlers.MemoryHandler(1, target=logging.StreamHandler()))
buffered.handlers[0].addFilter(redact_a_copy)

@app.resource
async def only_in_the_worker():
    logger.addFilter(Redact("TOKEN"))
    yield

@everywhere
def tell(text: str) -> None:
    logger.warning("%s has CARD and TOKEN", text)
    buffered.warning("%s has PIN", text)
"""


async def test_what_a_filter_takes_out_reaches_no_handler(scene):
    await scene.start(REDACTING)
    await scene.run_everywhere("tell")
    said = [line for line in (await scene.stop()).splitlines() if " has " in line]
    forms = "own {} has *** and ***", "reported {} has *** and ***", "{} has ***"
    assert sorted(said) == sorted(form.format(place) for form in forms for place in PLACES)


UNUSUAL = """
import collections, http, logging.handlers

class Braces(logging.LogRecord):
    def getMessage(self):
        return self.msg.format(*self.args) if self.name == "braces" else super().getMessage()

logging.setLogRecordFactory(Braces)

class Query:
    runs = 0

    def __repr__(self):
        self.runs += 1
        return "rows"

@everywhere
def braces(text: str) -> None:
    logging.getLogger("braces").warning("hello {}", text)

@everywhere
def extras(text: str) -> None:
    counts, query = collections.Counter(a=1), Query()
    logger.warning(text, extra={"status": http.HTTPStatus.OK, "counts": counts, "query": query})
    assert query.runs <= 1

@everywhere
def own_file(text: str) -> None:
    own = logging.getLogger("own." + text)
    own.propagate = False
    for number in range(3):
        own.addHandler(handler := logging.handlers.RotatingFileHandler(text, maxBytes=1000))
        own.warning("line %d", number)
        own.removeHandler(handler)
        handler.close()
        assert Path(text).read_text() == f"line {number}\\n"
        os.remove(text)
"""


@pytest.mark.libraries
@pytest.mark.parametrize("task", ["braces", "extras", "own_file"])
async def test_the_json_log_is_the_same_from_every_executor(scene, task):
    await scene.start(UNUSUAL, "-f", "w.log", "--log-format", "json")
    ids = await scene.run_everywhere(task)
    await scene.stop()
    entries = scene.read_json("w.log")
    for place, id in ids.items():
        expected = {
            "braces": [{"message": f"hello {place}"}],
            "extras": [{"message": place, "status": 200, "counts": {"a": 1}, "query": "rows"}],
            "own_file": [],
        }
        fields = "message", "status", "counts", "query"
        own = [each for each in entries if each.get("task_id") == id]
        assert [{k: each[k] for k in fields if k in each} for each in own] == expected[task]


AWKWARD = """
import sentry_sdk
from aqworker import Middleware

@dataclass(frozen=True)
class Frozen(Exception):
    attempt: int

class Lenient(Exception):
    def __getattr__(self, name):
        return None

@everywhere(retry=Retry(2, on=Frozen, backoff=0))
def frozen(text: str) -> None:
    raise Frozen(current_job().attempt)

app.task(frozen, name="limited_process", retry=Retry(2, on=Frozen, backoff=0), soft_time_limit=60)

@everywhere(hide_arguments=True)
def lenient(text: str) -> None:
    raise Lenient("no notes")
"""


@pytest.mark.libraries
@pytest.mark.parametrize("more", ["", "app.add_middleware(Middleware())", "app.conf.tracing=True"])
async def test_a_frozen_exception_passes_through_all_that_surrounds_a_task(scene, more):
    await scene.start(AWKWARD + more)
    ids = [*(await scene.run_everywhere("frozen")).values(), await scene.run("limited", "process")]
    log = await scene.stop()
    for id in ids:
        assert f"[{id}] became a dead letter (failed): Frozen: 2\n" in log
    assert "FrozenInstanceError" not in log


@pytest.mark.libraries
async def test_an_exception_that_answers_to_any_attribute_is_logged(scene):
    await scene.start(AWKWARD)
    ids = await scene.run_everywhere("lenient")
    log = await scene.stop()
    for id in ids.values():
        assert f"[{id}] became a dead letter (failed): Lenient: no notes\n" in log


LATER = """
import logging.config

@everywhere
def configure(text: str) -> None:
    logging.basicConfig(force=True, level="INFO", format="later %(task_name)s %(message)s")

@everywhere
def inform(text: str) -> None:
    logger.info("informed %s", text)

@everywhere
def clear(text: str) -> None:
    logging.config.dictConfig({"version": 1, "root": {"level": "ERROR"}, "loggers": {"shop": {}}})
"""


@pytest.mark.libraries
async def test_a_configuration_made_in_a_task_is_obeyed_and_doubles_no_line(scene):
    await scene.start(LATER)
    for place in ("process", "loop"):
        await scene.run("configure", place)
        await scene.run("inform", place)
    await scene.run("inform", "process", "again")
    for place in ("process", "loop"):
        await scene.run("clear", place)
    failed = await scene.run_everywhere("fail")
    log = await scene.stop()
    for executor, text in ("process", "process"), ("loop", "loop"), ("process", "again"):
        assert log.count(f"informed {text}") == 1
        assert f"later inform_{executor} informed {text}" in log
    for id in failed.values():
        assert len(re.findall(rf"ERROR aqworker: \w+\[{id}\] became a dead letter", log)) == 1


@pytest.mark.libraries
async def test_flags_outlast_a_configuration_made_later(scene):
    await scene.start(LATER, "-f", "w.log", "--log-format", "json", "-l", "info")
    for step in ("configure", "inform", "clear"):
        ids = await scene.run_everywhere(step)
    assert await scene.stop() == ""
    said = [entry["message"] for entry in scene.read_json("w.log")]
    for place in PLACES:
        assert said.count(f"informed {place}") == 1
        assert sum(f"[{ids[place]}] succeeded" in each for each in said) == 1


IN_A_RESOURCE = """
import logging.config, warnings

def add_request(record):
    record.request = request.get()
    return True

def configure(word):
    handler = {"class": "logging.StreamHandler", "formatter": "own", "filters": [add_request]}
    logging.config.dictConfig({
        "version": 1,
        "formatters": {"own": {"format": word + " %(request)s %(task_name)s %(message)s"}},
        "handlers": {"console": handler},
        "loggers": {"shop": {}},
        "root": {"handlers": ["console"]},
    })

@app.resource
def logging_set_up():
    warnings.warn("which makes the logger for warnings")
    configure("resource")
    yield

@everywhere
def warn(text: str) -> None:
    request.set(text)
    warnings.warn("warned " + text)
    raise KeyError(text)
"""


@pytest.mark.libraries
async def test_a_configuration_made_in_a_resource_hears_warnings_and_failures(scene):
    await scene.start(IN_A_RESOURCE)
    ids = await scene.run_everywhere("warn")
    log = await scene.stop()
    for place, id in ids.items():
        assert log.count(f"UserWarning: warned {place}") == log.count(f"[{id}] became") == 1
        assert re.search(rf"resource {place} warn_\w+ \S+ UserWarning: warned {place}", log)
        assert re.search(rf"resource {place} warn_\w+ warn_\w+\[{id}\] became", log)


@pytest.mark.libraries
async def test_a_configuration_that_is_reloaded_takes_the_place_of_the_old(scene, admin, tmp_path):
    code = f"{IN_A_RESOURCE.replace('@app.resource', '')}\nconfigure(Path('word').read_text())"
    (tmp_path / "word").write_text("old")
    await scene.start(code, worker_pool_restarts=True)
    await scene.run("warn", "process", "before")
    (tmp_path / "word").write_text("new")
    await admin.tell("pool_restart", ["scene"], reload=True)
    ids = await scene.run_everywhere("warn")
    log = await scene.stop()
    for place, id in ids.items():
        assert log.count(f"[{id}] became") == 1
        assert re.search(rf"new {place} warn_\w+ warn_\w+\[{id}\] became", log)


DJANGO = """
import django, django.conf
django.conf.settings.configure(LOGGING={
    "version": 1,
    "formatters": {"own": {"format": "own %(message)s"}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "own"}},
    "loggers": {"shop": {"handlers": ["console"]}},
})
django.setup()
"""


@pytest.mark.libraries
async def test_djangos_logging_with_no_root_handler_shows_failures_and_each_line_once(scene):
    await scene.start(DJANGO)
    await scene.run_everywhere("speak")
    failed = await scene.run_everywhere("fail")
    log = await scene.stop()
    for place in PLACES:
        assert log.count(f"said {place}") == log.count(f"own said {place}") == 1
        assert log.count(f"[{failed[place]}] became a dead letter") == 1


ROTATING = """
import logging.handlers

logger.propagate = False
logger.addHandler(logging.handlers.RotatingFileHandler("part", maxBytes=2000, backupCount=99))

@everywhere
def flood(text: str) -> None:
    for number in range(300):
        logger.warning("%s %03d", text, number)
        time.sleep(0.001)
"""


@pytest.mark.libraries
async def test_a_rotating_file_has_one_writer(scene, tmp_path):
    await scene.start(ROTATING, "-c", 3)
    senders = {"p1": "process", "p2": "process", "p3": "process", "t1": "thread"}
    await asyncio.gather(*(scene.run("flood", at, text) for text, at in senders.items()))
    await scene.stop()
    parts = sorted(tmp_path.glob("part*"), key=lambda path: -int(path.suffix[1:] or 0))
    assert all(1990 <= part.stat().st_size <= 2000 for part in parts[:-1])
    written = "".join(part.read_text() for part in parts).splitlines()
    for text in senders:
        expected = [f"{text} {number:03d}" for number in range(300)]
        assert [line for line in written if line.startswith(text)] == expected


STRUCTLOG = """
import structlog
from structlog.stdlib import ProcessorFormatter

shared = [structlog.contextvars.merge_contextvars, structlog.stdlib.ExtraAdder(["task_id"])]
structlog.configure(
    processors=[*shared, ProcessorFormatter.wrap_for_formatter],
    logger_factory=structlog.stdlib.LoggerFactory(),
)
last = [
    ProcessorFormatter.remove_processors_meta,
    structlog.processors.format_exc_info,
    structlog.processors.JSONRenderer(),
]
handler = logging.FileHandler("struct.log")
handler.setFormatter(ProcessorFormatter(foreign_pre_chain=shared, processors=last))
logging.root.addHandler(handler)

@everywhere
def structured(text: str) -> None:
    structlog.contextvars.bind_contextvars(place=text)
    structlog.get_logger("shop").warning("native", order=Order(7))
    logger.warning("foreign %s", 1)
    try:
        raise KeyError(text)
    except KeyError:
        structlog.get_logger("shop").exception("caught")
        raise
"""


@pytest.mark.libraries
async def test_structlog_renders_every_line_with_the_tasks_context(scene):
    await scene.start(STRUCTLOG)
    ids = await scene.run_everywhere("structured")
    await scene.stop()
    for place in PLACES:
        entries = [each for each in scene.read_json("struct.log") if each.get("place") == place]
        native, foreign, caught, failure = entries
        assert (native["event"], native["order"]) == ("native", "Order(number=7, lock=None)")
        assert (foreign["event"], foreign["task_id"]) == ("foreign 1", ids[place])
        assert "became a dead letter" in failure["event"]
        for entry in (caught, failure):
            assert entry["exception"].endswith(f"KeyError: '{place}'")


LOGURU = """
import loguru

class ToLoguru(logging.Handler):
    def emit(self, record):
        loguru.logger.opt(exception=record.exc_info).log(record.levelname, record.getMessage())

logging.basicConfig(handlers=[ToLoguru()], force=True)
loguru.logger.remove()
loguru.logger.add("loguru.log", serialize=True)

@everywhere
def through_loguru(text: str) -> None:
    with loguru.logger.contextualize(place=text):
        loguru.logger.info("native")
        logger.warning("foreign")
    raise KeyError(text)
"""


@pytest.mark.libraries
async def test_loguru_gets_each_line_once_with_its_context_and_exception(scene):
    await scene.start(LOGURU)
    ids = await scene.run_everywhere("through_loguru")
    assert "foreign" not in await scene.stop()
    records = [entry["record"] for entry in scene.read_json("loguru.log")]
    for place in PLACES:
        said = [each["message"] for each in records if each["extra"] == {"place": place}]
        assert said == ["native", "foreign"]
        (failure,) = [each for each in records if ids[place] in each["message"]]
        assert failure["exception"]["type"] == "KeyError"


ALARMED = """
import gc
from aqworker.worker.pool.child_main import Parent

class Late(BaseException):
    pass

class Alarm(logging.Handler):
    '''Rings in the child, which is by then held up in sending its next, long line.'''

    def emit(self, record):
        if record.msg == "ring":
            time.sleep(0.2)
            os.kill(record.process, signal.SIGALRM)
            time.sleep(0.1)

@app.resource
async def only_in_the_worker():
    logger.addHandler(Alarm())
    yield

@everywhere
def alarmed(text: str) -> None:
    def on_alarm(*_):
        rung.append(True)
        if text == "raise":
            raise Late
        logger.warning("rung")

    rung = []
    signal.signal(signal.SIGALRM, on_alarm)
    try:
        logger.warning("ring")
        while not rung:
            logger.warning("x" * 1_000_000)
    except Late:
        pass
    logger.warning("survived %s", text)

@everywhere
def garble(text: str) -> None:
    gc.unfreeze()
    (parent,) = [each for each in gc.get_referrers(Parent) if type(each) is Parent]
    parent.send(b"garbage", note=True)
    time.sleep(600)  # or its reply might arrive before the kill
"""


@pytest.mark.libraries
async def test_a_tasks_signal_handler_may_raise_or_log_while_a_line_is_on_its_way(scene):
    await scene.start(ALARMED)
    for how in ("raise", "log"):
        await scene.run("alarmed", "process", how)
    log = await scene.stop()
    assert re.findall(r": (rung|survived \w+)", log) == ["survived raise", "rung", "survived log"]


@pytest.mark.libraries
async def test_a_child_that_cannot_be_understood_counts_as_crashed(scene):
    await scene.start(ALARMED, task_max_crashes=1)
    id = await scene.run("garble", "process")
    assert f"[{id}] became a dead letter (crashed)" in await scene.stop()


FORKING = """
import multiprocessing

@everywhere
def fork(text: str) -> None:
    forked = multiprocessing.get_context("fork").Process(target=logger.error, args=["forked"])
    forked.start()
    forked.join()

@everywhere
def last_words(text: str) -> None:
    print(f"printed {text}")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.libraries
async def test_a_kill_loses_no_printed_line_and_a_tasks_fork_is_heard(scene, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    await scene.start(FORKING, task_max_crashes=1)
    await scene.run("fork", "process")
    await scene.run("last_words", "process")
    await scene.run("overrun", "loop")
    scene.worker.kill()
    for line in ("printed process\n", "printed loop\n", ": forked\n"):
        assert scene.worker.log.count(line) == 1


@pytest.mark.libraries
async def test_a_detached_worker_has_prints_and_lines_once_in_its_log_file(
    scene, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    code = (
        f"{DJANGO}\n@everywhere\ndef show(text: str) -> None: print('printed', text); speak(text)"
    )
    await scene.start(code, "--detach", "-f", "w.log", "--pidfile", "w.pid")
    assert await scene.worker.exit_status(40) == 0
    try:
        await scene.run_everywhere("show")
    finally:
        os.kill(int(scene.read("w.pid")), signal.SIGKILL)
    log = scene.read("w.log")
    for place in PLACES:
        assert log.count(f"printed {place}\n") == log.count(f"said {place}") == 1
