"""A task's log lines and prints come out the same, and once, wherever it runs."""

import asyncio
import logging
import os
import re
import signal
import subprocess
import sys

import pytest

from aqworker import TaskFailed, current_job
from tests.support import heard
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


def test_the_logger_is_silenced_only_by_name(tmp_path):
    (tmp_path / "log.ini").write_text(
        "[loggers]\nkeys=root\n[handlers]\nkeys=\n[formatters]\nkeys=\n[logger_root]\nhandlers="
    )
    script = """
import aqworker, logging.config
ours = logging.getLogger("aqworker")
logging.config.dictConfig({"version": 1})
ours.error("after dictConfig")
logging.config.fileConfig("log.ini")
ours.error("after fileConfig")
logging.config.dictConfig({"version": 1, "loggers": {"aqworker": {"level": "CRITICAL"}}})
ours.error("below its level")
ours.disabled = True
ours.critical("disabled")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stderr == b"after dictConfig\nafter fileConfig\n"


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

def rotate(name):
    each = logging.getLogger(name)
    if not each.handlers:
        each.propagate = False
        each.addHandler(logging.handlers.RotatingFileHandler(name, maxBytes=2000, backupCount=99))
    return each

rotate("early")

@everywhere
def flood(text: str) -> None:
    for name in ("early", "late") if "process" in current_job().task else ("early",):
        for number in range(300):
            rotate(name).warning("%s %03d", text, number)
            time.sleep(0.001)
"""


@pytest.mark.libraries
async def test_a_rotating_file_has_one_writer_even_if_a_task_opens_it(scene, tmp_path):
    await scene.start(ROTATING, "-c", 3)
    senders = {"p1": "process", "p2": "process", "p3": "process", "t1": "thread"}
    await asyncio.gather(*(scene.run("flood", at, text) for text, at in senders.items()))
    await scene.stop()
    for name, texts in ("early", list(senders)), ("late", list(senders)[:3]):
        parts = sorted(tmp_path.glob(f"{name}*"), key=lambda path: -int(path.suffix[1:] or 0))
        assert all(1990 <= part.stat().st_size <= 2000 for part in parts[:-1])
        written = "".join(part.read_text() for part in parts).splitlines()
        for text in texts:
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


FORKING = """
import multiprocessing

@everywhere
def fork(text: str) -> None:
    forked = multiprocessing.get_context("fork").Process(target=logger.error, args=["forked"])
    forked.start()
    forked.join()
"""


@pytest.mark.libraries
async def test_a_kill_loses_no_printed_line_and_a_tasks_fork_is_heard(scene, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    await scene.start(FORKING)
    await scene.run("fork", "process")
    for place in ("process", "loop"):
        await scene.run("overrun", place)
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
