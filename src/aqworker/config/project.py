"""Which SQLite file an app uses when it has no URL. All processes of a project must agree.

An app with tasks chooses by where its code is, and signs the folder: it lists its module in
.aqworker/apps. A process with no tasks, such as the command line without -A, looks upwards for a
signed folder. Earlier versions used the working directory, so unsigned files, called strays, may
lie anywhere in a project.
"""

import contextlib
import functools
import itertools
import os
import stat
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from aqworker.config.urls import Url, parse_url

_FILE = Path(".aqworker", "queue.db")
_SIGNATURES = Path(".aqworker", "apps")
_MARKERS = (
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "requirements.txt",
    "Pipfile",
    "manage.py",
    ".git",
    ".hg",
)
_MAX_SEARCHED = 1000


class Stray(NamedTuple):
    path: Path
    was_ours: bool
    """Whether an earlier version would have used this file from the working directory."""


class Project:
    def __init__(
        self, module: Mapping[str, Any] | None = None, tasks: Collection[str] = ()
    ) -> None:
        """`module` is the globals of the module that declares the app."""
        self.tasks = tasks
        self._file, self._package = ((module or {}).get(key) for key in ("__file__", "__package__"))

    @functools.cached_property
    def url(self) -> Url:
        """Chosen once, so that a later chdir cannot split one queue in two."""
        return parse_url(f"sqlite:///{self._folder / _FILE}")

    def sign(self) -> None:
        if self.tasks and self._signature(self._folder) not in _signatures(self._folder):
            with contextlib.suppress(OSError):  # opening the file will say what is wrong
                (self._folder / _FILE).parent.mkdir(exist_ok=True)
                with (self._folder / _SIGNATURES).open("a") as file:
                    file.write(f"{self._signature(self._folder)}\n")

    def strays(self, search: bool) -> Iterator[Stray]:
        """Yield the strays at and above the working directory, and with `search` all others."""
        if not self.tasks:
            return
        homes = self._homes()
        above = [each for each in (self._cwd, *self._cwd.parents) if homes[-1] in each.parents]
        below = list(itertools.takewhile(self._belongs, reversed(above)))
        searched = itertools.islice(self._walk(homes[-1]), _MAX_SEARCHED if search else 0)
        for folder in dict.fromkeys([*below, *searched]):
            unused = folder != self._folder and not _signatures(folder)
            if unused and _has_file(folder) and _is_usable(folder):
                yield Stray(folder / _FILE, folder in below and folder not in homes)

    @functools.cached_property
    def _cwd(self) -> Path:
        return Path.cwd()

    @functools.cached_property
    def _code(self) -> Path | None:
        """The app's top-level module or package, unless it is installed, or aqworker itself."""
        if not self._file or str(self._package).partition(".")[0] == "aqworker":
            return None
        path, depth = Path(self._file).resolve(), len((self._package or "").split("."))
        for _ in range(depth if self._package else 0):
            path = path.parent
        while os.path.lexists(path.parent / "__init__.py") and path.parent.name:  # run as a script
            path = path.parent
        installed = {"site-packages", "dist-packages"}.intersection(path.parts)
        return path if os.path.lexists(path) and not installed else None

    @functools.cached_property
    def _folder(self) -> Path:
        return self._folder_by_code() if self.tasks else self._folder_by_cwd()

    def _homes(self) -> list[Path]:
        """Return the folders from the app's code up to the root of its project."""
        if self._code is not None:
            base = self._code.parent
            homes = _up_to_root(base) or [base]
            if self._cwd.is_relative_to(homes[-1]):
                return homes
        return _up_to_root(self._cwd)[-1:] or [self._cwd]

    def _folder_by_code(self) -> Path:
        homes = [each for each in self._homes() if each == self._cwd or _is_usable(each)]
        signed = [each for each in homes if self._signature(each) in _signatures(each)]
        # Share another app's file only if it is in the working directory, or as a last resort.
        free = [each for each in homes if each == self._cwd or not _signatures(each)]
        existing = sorted(filter(_has_file, free), key=lambda each: each != self._cwd)
        return [*signed, *existing, *reversed(free), *homes, self._cwd][0]

    def _folder_by_cwd(self) -> Path:
        above = list(upwards(self._cwd))
        ours = [
            folder
            for at, folder in enumerate(above)
            if not at or (_is_usable(folder) and not _is_shadowed(folder, above[:at]))
        ]
        code = self._code and self._code.parent
        roots = [each for each in reversed(ours) if _is_root(each) or each == code]
        return [*filter(_signatures, ours), *filter(_has_file, ours), *roots, self._cwd][0]

    def _signature(self, folder: Path) -> str:
        code = self._code
        return str(code.relative_to(folder)) if code and code.is_relative_to(folder) else "."

    def _belongs(self, folder: Path) -> bool:
        """A folder with a marker, or with a module of the app's name, is another project."""
        if self._code is not None and self._code.is_relative_to(folder):
            return True
        return not (_is_root(folder) or (self._code and os.path.lexists(folder / self._code.name)))

    def _walk(self, root: Path) -> Iterator[Path]:
        """Yield the project's folders, the shallowest first."""
        folders = [root]
        for folder in folders:
            yield folder
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                found = (Path(each) for each in entries if each.is_dir(follow_symlinks=False))
                plain = (each for each in found if not _is_generated(each) and self._belongs(each))
                folders += itertools.islice(plain, max(0, _MAX_SEARCHED - len(folders)))


def upwards(start: Path) -> Iterator[Path]:
    """Yield a folder and its parents up to a project's root, but not a home or sticky folder."""
    home = Path(os.path.expanduser("~")).resolve()  # noqa: PTH111 (which may raise)
    for folder in (start, *start.parents):
        if folder != start and (home.is_relative_to(folder) or _is_sticky(folder)):
            return
        yield folder
        if _is_root(folder):
            return


def _up_to_root(start: Path) -> list[Path]:
    folders = list(upwards(start))
    return folders if _is_root(folders[-1]) else []


def _is_root(folder: Path) -> bool:
    return any(os.path.lexists(folder / marker) for marker in _MARKERS)


def _is_generated(folder: Path) -> bool:
    return folder.name.startswith((".", "__", "node_modules")) or os.path.lexists(
        folder / "pyvenv.cfg"
    )


def _is_sticky(folder: Path) -> bool:
    try:
        return bool(folder.stat().st_mode & stat.S_ISVTX)
    except OSError:
        return True


def _has_file(folder: Path) -> bool:
    return os.path.lexists(folder / _FILE)


def _is_shadowed(folder: Path, below: list[Path]) -> bool:
    """Whether a folder in `below` has a module of the same name as one that signed `folder`."""
    signed = [folder / each for each in _signatures(folder) if each != "."]
    rivals = {each / code.name for each in below for code in signed}
    return any(map(os.path.lexists, rivals.difference(signed)))


def _is_usable(folder: Path) -> bool:
    """Whether this user owns the folder's queue file, or may create one."""
    try:
        there = [each for each in (folder / _FILE.parent, folder / _FILE) if os.path.lexists(each)]
        if there:
            return all(each.lstat().st_uid == os.geteuid() for each in there)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def _signatures(folder: Path) -> list[str]:
    try:
        return (folder / _SIGNATURES).read_text(errors="replace").splitlines()
    except OSError:
        return []
