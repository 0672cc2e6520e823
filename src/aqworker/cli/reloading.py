"""`--autoreload`: noticing that the code has changed."""

import contextlib
import importlib.util
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from aqworker.app import App
from aqworker.cli import daemon
from aqworker.cli.output import warn
from aqworker.runtime import startup


class Changes:
    """Watches the tasks' modules, and the project's other modules that have been imported."""

    def __init__(self, app: App) -> None:
        self._polling = app.conf.worker_autoreload_polling or None
        named = {*app.conf.imports, *(each for task in app.tasks.values() for each in task.modules)}
        installed = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib")]
        self._files: dict[Path, int] = {}
        for name, module in list(sys.modules.items()):
            if not isinstance(file := getattr(module, "__file__", None), str):
                continue
            path = Path(file).resolve()
            ours = path.is_relative_to(Path.cwd()) and not any(map(path.is_relative_to, installed))
            if (ours or name in named) and path.exists():
                self._files[path] = _modified_at(path)

    async def first(self) -> Path:
        """Wait until a watched file changes, and return its path."""
        from watchfiles import awatch

        # Folders, because many editors save by replacing the file.
        events = awatch(
            *{path.parent for path in self._files},
            watch_filter=lambda _, path: Path(path) in self._files,
            recursive=False,
            force_polling=self._polling,
            rust_timeout=1000,
            yield_on_timeout=True,  # a change made before the watch began sends no event
        )
        async for _ in events:
            for path, modified in self._files.items():
                if _modified_at(path) != modified:
                    _forget_bytecode(path)
                    return path
        raise AssertionError("the watch has no end")


def restart(program_words: Sequence[str], error: object = None) -> NoReturn:
    """Restart, but after an error in the code only once that has changed.

    `program_words` lead to the command line within another program, such as Django's `manage.py`.
    """
    from watchfiles import PythonFilter, watch

    events = watch(Path.cwd(), watch_filter=PythonFilter(), rust_timeout=200, yield_on_timeout=True)
    changed = next(events)  # which starts the watch
    while error := error or (program_words and _failure_to_reach(program_words)):
        warn(f"Error: {error}\nWaiting for a change.")
        for _, path in changed or next(filter(None, events)):
            _forget_bytecode(Path(path))
        error, changed = None, set()
    daemon.restart()


def _failure_to_reach(program_words: Sequence[str]) -> str | None:
    """Such a program imports the project first, and would die before we could catch anything."""
    program = daemon.own_command()[: 1 - len(sys.argv)]
    directory, environment = startup.recall()
    command = [*program, *program_words, "--version"]
    done = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, check=False
    )
    return f"the project does not load.\n{done.stderr.rstrip()}" if done.returncode else None


def _modified_at(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0


def _forget_bytecode(path: Path) -> None:
    """Python would reuse the .pyc after an edit that keeps the size, within the same second."""
    with contextlib.suppress(OSError):
        Path(importlib.util.cache_from_source(str(path))).unlink()
