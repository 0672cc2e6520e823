"""The examples in the README and the docs work as written.

A Python block that starts with `# name.py` is added to that file. The other Python blocks run in
order, with top-level await. Then each `$` line runs. A line with `aqworker ... run` goes first, in
the background.
"""

import dataclasses
import re
import shlex
import sys
from decimal import Decimal

import pytest

from aqworker import Settings, message
from aqworker.codec import read_plain
from aqworker.codec.scalars import SCALARS
from tests.support import processes
from tests.support.processes import COMMAND, ROOT

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
RUN_WITH_AWAIT = (
    "import ast, asyncio, sys; "
    "asyncio.run(eval(compile(sys.stdin.read(), 'page', 'exec', ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)))"
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
async def test_a_pages_examples_run(page, tmp_path):
    script = "import asyncio\nawait asyncio.sleep(0)\n"
    for block in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", block):
            with (tmp_path / name[1]).open("a") as file:
                file.write(block)
        else:
            script += block
    lines = re.findall(r"^\$ aqworker (.*)", "".join(blocks(page, "console")), re.MULTILINE)
    commands = [shlex.split(line, comments=True) for line in lines]
    start = next((each for each in commands if "run" in each), ["-A", "tasks", "run"])

    worker = processes.WorkerProcess(start, tmp_path / "worker.log", processes.environment())
    try:
        await worker.logs("\nready\n")
        env = processes.environment() | {"OPS_TOKEN": "sesame"}
        done = await processes.run(
            sys.executable, "-c", RUN_WITH_AWAIT, cwd=tmp_path, env=env, stdin=script
        )
        assert done.returncode == 0, done.stderr
        for command in commands:
            if command is not start:
                done = await processes.run(COMMAND, *command, cwd=tmp_path)
                assert done.returncode == 0, f"{command}: {done.stderr}"
    finally:
        worker.kill()


async def test_the_demo_prints_both_results_and_exits(tmp_path):
    done = await processes.run(sys.executable, ROOT / "examples/demo.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"Hello, world, .*\n17,984 primes .*\n", done.stdout)


def test_the_documented_format_is_the_real_one():
    (example,) = blocks("formats.md", "json")
    assert read_plain(message.decode(example.encode()).kwargs) == {"total": Decimal("9.90")}
    for name in [*message.Message.__struct_fields__, *(each.tag for each in SCALARS.values())]:
        assert f"`{name}`" in PAGES["formats.md"]


def test_the_reference_lists_every_setting_and_no_other():
    table = PAGES["reference.md"].partition("## Commands")[0]
    listed = re.findall(r"^\| `(\w+)`", table, re.MULTILINE)
    assert listed == [field.name for field in dataclasses.fields(Settings)]
