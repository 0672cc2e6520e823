"""Which module declares a thing, and what other processes call that module."""

import functools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType

from aqworker.config.project import upwards

_MAIN = ("__main__", "__mp_main__")


@dataclass(frozen=True, slots=True, eq=False)
class Origin:
    """Where a task, a resource, a schedule or a command was declared."""

    module: str
    """What another process must import to make the same declaration."""
    is_importable: bool
    """False at a prompt or in a notebook."""
    execution: CodeType | None
    """The top-level code that was running. Each import, reload and notebook cell has its own."""

    @classmethod
    def here(cls) -> "Origin":
        """Return the module that is being imported, which may declare through any helper.

        The main program is at the bottom of every stack, so it counts only as a direct caller.
        """
        frames = list(_callers_frames())
        top = _top_level(frames)
        frame = top if top and _is_import(top) else frames[0]
        has_file = frame.f_globals.get("__file__", "<stdin>") != "<stdin>"
        return cls(_name_of(frame), has_file, top.f_code if top else None)

    def repeats(self, earlier: "Origin") -> bool:
        """Whether one module has run twice: it was reloaded, or is both imported and `__main__`."""
        now, then = self.execution, earlier.execution
        if now is None or then is None or now is then:
            return False
        at_a_prompt = not (self.is_importable or earlier.is_importable)
        return at_a_prompt or Path(now.co_filename).resolve() == Path(then.co_filename).resolve()


def is_importing() -> bool:
    """Whether the caller runs because a module is being imported."""
    top = _top_level(_callers_frames())
    return top is not None and _is_import(top)


def is_serving_request() -> bool:
    """Whether a WSGI or ASGI application has called the caller, in this thread, for a request."""
    for frame in _callers_frames():
        parameters = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        if parameters[-2:] == ("environ", "start_response"):
            return True
        if parameters[-3:] == ("scope", "receive", "send"):
            scope = frame.f_locals.get("scope")
            return isinstance(scope, dict) and scope.get("type") in ("http", "websocket")
    return False


def importable_name(module: str) -> str:
    """Return the name that other processes know a module by, even if it runs as `__main__` here."""
    if module not in _MAIN:
        return module
    main = sys.modules[module]
    if main.__spec__ is not None:
        return main.__spec__.name
    path = getattr(main, "__file__", None)
    return _name_of_script(path) if path else module


@functools.cache
def other_names(module: str) -> list[str]:
    """Return the names that a module's file gets in a process that started in another folder.

    A shorter name may well mean another file, so those count only for the script that is running.
    """
    if not (path := getattr(sys.modules.get(module), "__file__", None)):
        return []
    file, own = Path(path).resolve(), importable_name(module)
    paths = [file.with_suffix("").relative_to(root).parts for root in upwards(file.parent)]
    names = [".".join(each) for each in paths if not _is_elsewhere(each, file)]
    return [each for each in names if each.endswith(f".{own}") or (module in _MAIN and each != own)]


def _is_elsewhere(parts: tuple[str, ...], file: Path) -> bool:
    rivals = (Path(root, *parts).with_suffix(".py") for root in sys.path)
    return any(each.exists() and each.resolve() != file for each in rivals)


@functools.cache  # so that a later chdir cannot give one module two names
def _name_of_script(path: str) -> str:
    """Name a script as `aqworker -A` would import it from the same working directory."""
    folder, cwd = Path(path).parent.resolve(), Path.cwd()
    roots = [Path(each).resolve() for each in sys.path]
    if folder in roots:
        roots.remove(folder)  # Python puts every script's folder there
    above = [folder, *folder.parents]
    outside = next((each for each in above if not (each / "__init__.py").exists()), folder)
    if outside in roots:
        root = outside
    elif outside != folder:
        root = cwd if cwd in above[: above.index(outside)] else outside
    else:  # a namespace package, or no package
        root = next((each for each in upwards(folder) if each in (cwd, *roots)), folder)
    packages = folder.relative_to(root).parts
    return ".".join([*(packages if all(map(str.isidentifier, packages)) else ()), Path(path).stem])


def _callers_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if _name_of(frame).partition(".")[0] != "aqworker" or frame.f_back is None:
            yield frame
        frame = frame.f_back


def _top_level(frames: Iterable[FrameType]) -> FrameType | None:
    return next((each for each in frames if each.f_code.co_name == "<module>"), None)


def _is_import(top: FrameType) -> bool:
    return _name_of(top) not in _MAIN and _name_of(top) in sys.modules


def _name_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "__main__"))
