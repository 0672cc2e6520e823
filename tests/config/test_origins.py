"""A module has one name in every process, and declares each name once."""

import importlib
import runpy
import sys
import types

import pytest

from aqworker import App, ImproperlyConfigured
from aqworker.config import origins
from tests.support import processes

SCRIPT = """
import functools, operator
from dataclasses import dataclass
from aqworker import App

app = App()

@dataclass
class Name:
    text: str

@app.task
def hello(name: Name) -> Name:
    return Name(f"Hello, {name.text}")

double = app.task(functools.partial(operator.mul, 2), name="double")

if __name__ == "__main__":
    print(hello.name, hello.enqueue_sync(Name("you")).result_sync(20))
    print(double.enqueue_sync(4).result_sync(20))
"""


@pytest.mark.parametrize(
    ("files", "cwd", "path", "expected"),
    [
        ("jobs.py", ".", [], "jobs"),
        ("shop/jobs.py shop/__init__.py", ".", [], "shop.jobs"),
        ("shop/jobs.py", ".", [], "shop.jobs"),
        ("shop/jobs.py shop/__init__.py", "shop", [], "jobs"),
        ("shop/jobs.py shop/__init__.py", "shop", ["."], "shop.jobs"),
        ("jobs.py __init__.py", ".", [], "jobs"),
        (
            "src/shop/mail/jobs.py src/shop/__init__.py src/shop/mail/__init__.py",
            ".",
            [],
            "shop.mail.jobs",
        ),
        ("src/jobs.py", ".", ["src"], "jobs"),
        ("src/shop/jobs.py", ".", ["src"], "shop.jobs"),
        ("service/jobs.py service/pyproject.toml", ".", [], "jobs"),
        ("my-scripts/jobs.py", ".", [], "jobs"),
        ("shop/jobs.py", "/", [], "jobs"),
        ("shop/jobs.py shop/__init__.py", "/", [], "shop.jobs"),
    ],
)
def test_a_script_is_named_as_a_worker_there_would_import_it(
    tmp_path, monkeypatch, files, cwd, path, expected
):
    for name in [*files.split(), "pyproject.toml"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    script = tmp_path / files.split()[0]
    script.write_text("name = importable_name(__name__)")
    monkeypatch.chdir(tmp_path / cwd)
    monkeypatch.setattr(sys, "path", [str(script.parent), *(str(tmp_path / each) for each in path)])
    ran = runpy.run_path(str(script), {"importable_name": origins.importable_name}, "__main__")
    assert ran["name"] == expected


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("module", ["shop.jobs", "jobs"])
async def test_a_script_in_a_package_reaches_its_worker(conf, tmp_path, start_worker, module):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/jobs.py").write_text(SCRIPT)
    if module == "jobs":  # as for a worker that is started inside shop
        (tmp_path / "jobs.py").symlink_to("shop/jobs.py")
    await start_worker("-c", 1, app=module)
    env = processes.environment(**conf)
    done = await processes.run(sys.executable, "shop/jobs.py", cwd=tmp_path, env=env)
    assert (done.stdout, done.stderr) == ("shop.jobs.hello Name(text='Hello, you')\n8\n", "")


def test_a_module_does_not_answer_to_a_name_that_means_another_file(tmp_path, monkeypatch):
    for name in ("pyproject.toml", "api/shop/tasks.py", "api/shop/shop/tasks.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.syspath_prepend(tmp_path / "api/shop")
    module = types.SimpleNamespace(__file__=str(tmp_path / "api/shop/tasks.py"))
    monkeypatch.setitem(sys.modules, "tasks", module)
    assert origins.other_names.__wrapped__("tasks") == ["api.shop.tasks"]


DECLARATIONS = {
    "task": "@app.task\ndef thing(): pass\n",
    "method": "app.task(type('Mailer', (), {'send': lambda self: 0})().send, name='thing')\n",
    "resource": "@app.resource\ndef thing(): yield\n",
    "command": "@app.control_command\ndef thing(worker): pass\n",
    "schedule": "app.schedule('thing', tick.call(), every=60)\n",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Import some source as a module that finds `app` and a task `tick` ready."""
    app = App()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("builtins.app", app, raising=False)
    monkeypatch.setattr("builtins.tick", app.task(lambda: 0), raising=False)

    def load(source):
        (tmp_path / "declaring.py").write_text(source)
        return importlib.import_module("declaring")

    yield load
    sys.modules.pop("declaring", None)


@pytest.mark.parametrize("what", DECLARATIONS)
def test_a_module_may_declare_again_when_it_runs_again(load, what):
    module = importlib.reload(load(DECLARATIONS[what]))
    runpy.run_path(module.__file__, run_name="__main__")


@pytest.mark.parametrize("what", DECLARATIONS)
def test_a_module_cannot_declare_one_name_twice(load, what):
    with pytest.raises(ImproperlyConfigured, match=r"is taken|twice|already"):
        load(DECLARATIONS[what] * 2)


def test_a_helper_that_is_called_after_its_import_cannot_take_a_name_again(load):
    module = load(f"def declare(): {DECLARATIONS['method']}declare()")
    with pytest.raises(ImproperlyConfigured, match="is taken"):
        module.declare()


def test_at_a_prompt_a_def_may_be_typed_again_but_nothing_else_takes_its_name():
    prompt = {"app": App(), "__name__": "prompt"}
    for what in ("task", "task", "method"):
        exec(DECLARATIONS[what], prompt)
    with pytest.raises(ImproperlyConfigured, match="is taken"):
        exec(DECLARATIONS["method"], prompt)
