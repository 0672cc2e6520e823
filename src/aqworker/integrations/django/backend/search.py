"""Finding a project's Django tasks, in whichever of its modules they are.

A worker does this as it starts, by reading the project's source. So the name in a message is only
ever looked up among the tasks that were found, and never imported.
"""

import ast
import functools
import importlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from django.apps import apps
from django.conf import ENVIRONMENT_VARIABLE, settings
from django.tasks import Task

from aqworker.integrations.django.backend.options import DjangoTask

logger = logging.getLogger("aqworker")

_NOT_SEARCHED = re.compile(r"tests?|test_.*|.*_tests?|conftest|migrations|setup|manage|__main__")
_MENTION = re.compile(rb"django\.tasks|from\s+django\s+import")
_DECORATOR = ("django.tasks.task", "django.tasks.base.task")


def project_tasks() -> list[DjangoTask]:
    """Import the modules that declare tasks, and return those, whichever backend they name."""
    found = (each for module in _import_modules() for each in vars(module).values())
    return [each for each in found if issubclass(type(each), Task)]  # wakes no lazy object


@functools.cache
def _import_modules() -> list[ModuleType]:
    """The URLconf leads to the tasks that a helper of the project's own declares."""
    files: dict[Path, str] = {}
    for folder, package in _roots():
        for name, file in _modules_in(folder, package):
            files.setdefault(file.resolve(), name)
    if script := getattr(sys.modules["__main__"], "__file__", None):
        files.pop(Path(script).resolve(), None)  # it has run, and must not run again
    names = [name for file, name in files.items() if _uses_decorator(file)]
    modules = []
    for name in filter(None, [getattr(settings, "ROOT_URLCONF", None), *names]):
        try:
            modules.append(importlib.import_module(name))
        except (Exception, SystemExit):  # the project itself may never import it
            logger.exception("%s cannot be imported, so any tasks in it will not run", name)
    return modules


def _roots() -> Iterator[tuple[Path, str]]:
    """The apps come first, because a file that has two names is imported by its app's."""
    for config in apps.get_app_configs():
        if config.name.partition(".")[0] not in ("django", "aqworker"):
            yield Path(config.path), config.name
    top = os.environ.get(ENVIRONMENT_VARIABLE, "").partition(".")[0]
    module = sys.modules.get(top)
    if folders := list(map(Path, getattr(module, "__path__", ()))):
        yield folders[0], top
    place = folders[0] if folders else getattr(module, "__file__", None)
    if place and Path(place).parent.name not in ("site-packages", "dist-packages"):
        yield Path(place).parent, ""


def _modules_in(folder: Path, package: str) -> Iterator[tuple[str, Path]]:
    """Only packages are entered. That keeps out virtual environments, assets and uploads."""
    for path in sorted(folder.iterdir()):
        if not path.stem.isidentifier() or _NOT_SEARCHED.fullmatch(path.stem):
            continue
        name = f"{package}.{path.stem}".removeprefix(".").removesuffix(".__init__")
        if path.suffix == ".py" and name != "__init__":
            yield name, path
        elif not (path.suffix or path.is_symlink()) and os.access(path / "__init__.py", os.R_OK):
            yield from _modules_in(path, name)


def _uses_decorator(file: Path) -> bool:
    """Whether a module applies Django's `task`. Celery's, Invoke's and Locust's do not count."""
    try:
        source = file.read_bytes()
        if not (b"task" in source and _MENTION.search(source)):
            return False
        nodes = list(ast.walk(ast.parse(source)))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return False
    # A name may be bound more than once, as by a fallback to another package.
    imported = [pair for node in nodes for pair in _imported_by(node)]
    applied = [each for node in nodes for each in getattr(node, "decorator_list", ())]
    applied += [node.func for node in nodes if isinstance(node, ast.Call)]
    called = set()
    for first, *rest in set(map(_dotted, applied)):
        meanings = [first, *(full for name, full in imported if name == first)]
        called |= {".".join([meaning, *rest]) for meaning in meanings}
    is_bare_script = "django.setup" in called and b"__main__" not in source  # to import is to run
    return not (is_bare_script or called.isdisjoint(_DECORATOR))


def _dotted(node: ast.AST) -> tuple[str, ...]:
    """Return the parts of `a.b.c`. The first is empty if it is any other expression."""
    parts: tuple[str, ...] = ()
    while isinstance(node, ast.Attribute):
        parts, node = (node.attr, *parts), node.value
    return (node.id if isinstance(node, ast.Name) else "", *parts)


def _imported_by(node: ast.AST) -> list[tuple[str, str]]:
    """Return each name that a statement binds, with the full name that it stands for."""
    if isinstance(node, ast.Import):
        return [(each.asname or each.name, each.name) for each in node.names]
    if isinstance(node, ast.ImportFrom):
        names = [(each.asname, "task" if each.name == "*" else each.name) for each in node.names]
        ours = (node.module or "").startswith("django")
        return [(alias or name, f"{node.module}.{name}") for alias, name in names if ours]
    return []
