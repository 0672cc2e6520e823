"""The examples in the README and the docs work as written.

tests/support/examples.py says how a page is read. Its script and commands run beside a worker, or
if it has a test file, pytest runs. Recipes and the page on transactions are in test_recipes.py.
"""

import ast
import dataclasses
import inspect
import itertools
import re
import sys
from decimal import Decimal

import pytest
import typer

import aqworker
from aqworker import Settings
from aqworker.cli.main import build
from aqworker.formats import message
from aqworker.formats.codec import read_plain
from aqworker.formats.codec.scalars import SCALARS
from tests.support import processes
from tests.support.examples import Examples, blocks
from tests.support.processes import ROOT

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
WITH_EXAMPLES = {page for page, text in PAGES.items() if blocks(text, "python")}
TESTED_ELSEWHERE = {"django-tasks.md", "recipes.md", "transactions.md"}


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(WITH_EXAMPLES - TESTED_ELSEWHERE))
async def test_a_pages_examples_run(page, tmp_path):
    examples = Examples(PAGES[page], tmp_path, OPS_TOKEN="sesame")
    if any(tmp_path.glob("test_*.py")):
        await examples.run("pytest")
    else:
        async with examples.worker():
            await examples.run_all()


def test_the_manual_mentions_every_exported_name():
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", "".join(PAGES.values()), re.DOTALL))
    assert not set(aqworker.__all__) - set(re.findall(r"\w+", code))


@pytest.mark.slow
async def test_the_demo_prints_both_results_and_exits(tmp_path):
    done = await processes.run(sys.executable, ROOT / "examples/demo.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"Hello, world, .*\n17,984 primes .*\n", done.stdout)


def test_the_documented_format_is_the_real_one():
    (example,) = blocks(PAGES["formats.md"], "json")
    assert read_plain(message.decode(example.encode()).kwargs) == {"total": Decimal("9.90")}
    for name in [*message.Message.__struct_fields__, *(each.tag for each in SCALARS.values())]:
        assert f"`{name}`" in PAGES["formats.md"]


def test_the_reference_has_every_setting_with_its_default_and_meaning():
    table = PAGES["reference.md"].partition("## Commands")[0]
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*) \|$", table, re.MULTILINE)
    assert [row[0] for row in rows] == [field.name for field in dataclasses.fields(Settings)]
    (source,) = ast.parse(inspect.getsource(Settings)).body
    docstrings = {
        field.target.id: following.value.value
        for field, following in itertools.pairwise(source.body)
        if isinstance(field, ast.AnnAssign)
    }
    for name, default, meaning in rows:
        actual = getattr(Settings(), name)
        assert meaning == " ".join(docstrings[name].split())
        if default == "none":
            assert actual in (None, ())
        else:
            assert getattr(Settings(**{name: default.replace(",", "")}), name) == actual


def test_the_reference_has_every_command_with_its_options():
    def commands(group, prefix=""):
        for name, command in group.commands.items():
            if hasattr(command, "commands"):
                yield from commands(command, f"{name} ")
            elif not command.hidden:
                flags = [[opt for opt in each.opts if opt[:2] == "--"] for each in command.params]
                yield prefix + name, {each[0] for each in flags if each} - shared

    shared = {"--app", "--broker", "--store", "--help"}
    table = PAGES["reference.md"].partition("## Commands")[2].partition("## Errors")[0]
    rows = re.findall(r"^\| `([a-z ]+)` \| .* \| (.*) \|$", table, re.MULTILINE)
    listed = {name: set(re.findall(r"--[\w-]+", options)) for name, options in rows}
    assert listed == dict(commands(typer.main.get_command(build())))


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", h.replace(" ", "-")) for h in headings]
