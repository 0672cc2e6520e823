"""A task sees the same process state on the loop, in a thread, in the pool and as a suspect."""

import asyncio
import os
import signal
import sys

import httpx
import pytest

from tests.support import programs
from tests.support.marks import EVERY_BROKER
from tests.support.programs import PLACES, call, looks
from tests.support.servers import free_port
from tests.support.waiting import lines, until

pytestmark = [pytest.mark.slow, pytest.mark.on("redis")]

LOOK = """
import atexit, contextvars, decimal, locale, os, signal, socket, subprocess, sys, time, warnings

tenant = contextvars.ContextVar("tenant", default=None)
SIGNALS = "import signal as s; print(s.pthread_sigmask(0, []), *map(s.getsignal, (1, 3, 10, 15)))"

def look():
    mask = os.umask(0)
    os.umask(mask)
    return {
        "pid": os.getpid(),
        "argv": ascii(sys.argv),
        "path": sys.path,
        "directory": os.getcwd(),
        "environment": ascii(sorted(os.environ.items())),
        "at import": AT_IMPORT,
        "flags": [str(sys.flags), sys._xoptions, sys.__stdout__.write_through, __debug__],
        "warnings": [str(each) for each in warnings.filters if each[0] == "error"],
        "recursion": sys.getrecursionlimit(),
        "umask": mask,
        "locale": locale.setlocale(locale.LC_ALL),
        "zone": time.strftime("%Z"),
        "third": str(decimal.Decimal(1) / 3),
        "tenant": tenant.get(),
        "timeout": socket.getdefaulttimeout(),
        "sigpipe": signal.getsignal(signal.SIGPIPE).name,
        "signals": subprocess.check_output([sys.executable, "-ISc", SIGNALS], text=True),
    }
"""

CHANGES_AT_IMPORT = """
os.chdir("data")
sys.path.insert(0, "vendor")
os.environ["SEARCH"] += ":more"
AT_IMPORT = [os.environ.pop("TOKEN"), os.environ["SEARCH"], ascii(sys.argv)]
os.environ["TZ"] = "ABC-3"
time.tzset()
os.umask(0o027)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
locale.setlocale(locale.LC_ALL, "C")
sys.setrecursionlimit(4321)
socket.setdefaulttimeout(30)
warnings.filterwarnings("error", "careful")
decimal.getcontext().prec = 3
tenant.set("acme")

@atexit.register
def sign_off():
    with open("exits", "a") as file:
        print(os.getpid(), file=file)
"""

RESOURCE = """
@app.resource
async def secrets():
    os.environ["FETCHED"] = "later"
    yield
"""


async def the_one_world(app):
    seen = await looks(app)
    pids = {place: each.pop("pid") for place, each in seen.items()}
    assert seen == dict.fromkeys(PLACES, seen["loop"])
    return seen["loop"], pids


async def test_what_a_module_changes_at_import_is_changed_once_everywhere(app, conf, tmp_path):
    (tmp_path / "data").mkdir()
    for hidden in ("dataclasses", "socket"):  # the worker has the real ones before it looks here
        (tmp_path / f"{hidden}.py").write_text("raise ImportError")
    (tmp_path / "second.py").write_text("import sys; assert 'tasks' in sys.modules")
    flags = ("-P", "-O", "-u", "-Werror::FutureWarning", "-Xint_max_str_digits=999", "-Xmine")
    command = (sys.executable, *flags, "-m", "aqworker", "-A", "tasks", "run")
    program = programs.Program(
        *(tmp_path, conf | {"imports": "second"}, LOOK + CHANGES_AT_IMPORT, *command),
        tail=RESOURCE,
        SEARCH="base",
        TOKEN="t",
        NOT_TEXT="\udcff",
        PYTHONUNBUFFERED="",
    )
    async with program:
        world, pids = await the_one_world(app)
        assert len(set(pids.values())) == 3
        assert world["at import"][:2] == ["t", "base:more"]
        assert (world["third"], world["tenant"], world["zone"]) == ("0.333", "acme", "ABC")
        assert (world["signals"], world["sigpipe"]) == ("set() 0 0 0 0\n", "SIG_IGN")
        assert "FETCHED" in world["environment"]

        program.signal(signal.SIGHUP)
        await until(lambda: program.log.count("\nready\n") == 2 or not program.alive)
        assert set(lines(tmp_path / "data/exits")) == set(map(str, pids.values()))
        assert await call(app, "thread") == world | {"pid": program.pid}


GUARDED = """
AT_IMPORT = None
if __name__ == "__main__":
    os.chdir("data")
    sys.path.append("vendor")
    os.environ["LOADED"] = "yes"
    locale.setlocale(locale.LC_ALL, "C")
    sys.setrecursionlimit(4321)
    socket.setdefaulttimeout(30)
    app.main()
"""


async def test_what_a_script_changes_under_its_guard_reaches_children(app, conf, tmp_path):
    (tmp_path / "data").mkdir()
    command = (sys.executable, "tasks.py", "run")
    async with programs.Program(tmp_path, conf, LOOK, *command, tail=GUARDED):
        world, _ = await the_one_world(app)
        assert (world["recursion"], world["timeout"]) == (4321, 30)


@pytest.mark.libraries
async def test_a_script_that_has_left_its_folder_can_restart(conf, tmp_path):
    tail = "if __name__ == '__main__': os.chdir('/'); app.main()"
    command = (sys.executable, "tasks.py", "run")
    async with programs.Program(tmp_path, conf, "import os", *command, tail=tail) as script:
        script.signal(signal.SIGHUP)
        await until(lambda: script.log.count("\nready\n") == 2)


@pytest.mark.libraries
async def test_a_cold_shutdown_runs_exit_handlers_but_is_not_held_by_one(app, conf, tmp_path):
    head = """
        import atexit, threading
        never = threading.Event()
        atexit.register(print, "signed off")
        def look():
            atexit.register(never.wait)
            print("began", flush=True)
            never.wait()
    """
    conf = conf | {"worker_cancel_timeout": 0.1}
    async with programs.worker(tmp_path, conf, head, "--pool=threads") as worker:
        await app.send("thread")
        await worker.logs("began")
        worker.signal(signal.SIGQUIT)
        assert (await worker.exit_status(), "signed off" in worker.log) == (0, True)


@EVERY_BROKER
@pytest.mark.libraries
async def test_a_default_socket_timeout_ends_no_idle_process(app, conf, tmp_path):
    head = "import os, socket; socket.setdefaulttimeout(0.05); look = os.getpid"
    async with programs.worker(tmp_path, conf, head, "--http-port", port := free_port()) as worker:
        pids = worker.children(), worker.liveness_process()
        for _ in range(2):
            await asyncio.sleep(0.3)  # idle for longer than the timeout
            assert [await call(app, "process")] == pids[0]
        assert (worker.children(), worker.liveness_process()) == pids
        assert httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).text == "ok\n"
        await worker.logs_nothing_after("\nready\n")


STARTS_PROCESSES = """
import asyncio, multiprocessing, os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

def double(number):
    return 2 * number

def look():
    doubled = []
    for method in ("spawn", "forkserver", "fork"):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            doubled.append(pool.submit(double, 21).result())
    return doubled
"""

RUNS_A_LOOP = """
def own_loop():
    return asyncio.run(asyncio.sleep(0, "slept"))

app.task(name="run_in_thread", executor="thread")(lambda: own_loop())
app.task(name="run_in_process")(own_loop)

if __name__ == "__main__":
    app.main()
"""


@pytest.mark.libraries
@pytest.mark.parametrize("command", [["tasks.py"], ["-m", "aqworker", "-A", "tasks"]], ids=" ".join)
async def test_a_task_can_start_processes_and_loops_of_its_own(app, conf, tmp_path, command):
    command = (sys.executable, *command, "run")
    async with programs.Program(tmp_path, conf, STARTS_PROCESSES, *command, tail=RUNS_A_LOOP):
        assert await looks(app) == {place: [42] * 3 for place in PLACES}
        assert await call(app, "run_in_thread") == await call(app, "run_in_process") == "slept"


WANDERS = """
@app.task(name="wander")
async def wander():
    os.chdir("/")
    os.environ["LEFT"] = "behind"
"""


@pytest.mark.libraries
async def test_a_new_pool_process_gets_the_workers_present_directory_and_variables(
    app, conf, tmp_path
):
    head = "import os; look = lambda: [os.getcwd(), os.getenv('LEFT')]"
    async with programs.worker(tmp_path, conf, head, tail=WANDERS) as worker:
        await call(app, "wander")
        os.kill(first := worker.children()[0], signal.SIGKILL)
        await until(lambda: worker.children() not in ([], [first]))
        assert await call(app, "process") == await call(app, "thread") == ["/", "behind"]
