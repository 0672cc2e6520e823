"""Facts about the machine that a worker runs on: its name there, and the CPUs and memory."""

import contextlib
import functools
import math
import os
import re
import socket
from pathlib import Path

from aqworker.config import names
from aqworker.errors import ImproperlyConfigured, read

_PROC = Path("/proc/self")
_NO_LIMIT = 2**62
"""cgroup v1 writes a number above this where v2 writes "max"."""


def node_name(pattern: str | None) -> str:
    """Expand `-n`: %h is the host, %n its first part and %d its domain."""
    host = socket.gethostname()
    short, _, domain = host.partition(".")
    expanded = _expand((pattern or "").strip(), {"%h": host, "%n": short, "%d": domain}, 0)
    name, _, place = map(str.strip, expanded.rpartition("@"))
    node = f"{name or 'aqworker'}@{place or host}"
    return read("the node's name", names.name, node, ImproperlyConfigured)


def expand_path(pattern: str, node: str, index: int = 0) -> Path:
    """Expand a path: %p is the node, %n its part before the @, %h that after and %d its domain."""
    node = node.replace("/", "_")
    name, _, host = node.rpartition("@")
    values = {"%p": node, "%n": name, "%h": host, "%d": host.partition(".")[2]}
    return Path(os.path.expanduser(_expand(pattern, values, index)))  # noqa: PTH111


def _expand(pattern: str, values: dict[str, str], index: int) -> str:
    """%i is the pool index, and %I the same with a dash, or nothing in the main process."""
    values = values | {"%i": str(index), "%I": f"-{index}" if index else "", "%%": "%"}

    def value(match: re.Match[str]) -> str:
        if match[0] not in values:
            raise ImproperlyConfigured(
                f"{pattern!r} has {match[0]!r}. It can use {', '.join(values)}"
            )
        return values[match[0]]

    return re.sub("%.?", value, pattern)


def memory_in_use(cgroup: Path | None = None) -> float | None:
    """Return the share of the container's memory limit that is taken, if there is a limit."""
    for folder in [cgroup] if cgroup else _cgroups("memory", _PROC)[:1]:
        limit = _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
        with contextlib.suppress(OSError, ValueError):
            if limit and 0 < limit[0] < _NO_LIMIT:
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                kinds = ("anon", "shmem") if "anon" in used else ("total_rss", "total_shmem")
                return sum(int(used.get(kind, 0)) for kind in kinds) / limit[0]
    return None


def kill_first_when_out_of_memory(pid: int) -> None:
    """Ask Linux to choose this process when it has to kill one for memory."""
    with contextlib.suppress(OSError):  # not Linux
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")


def available_cpus(proc: Path = _PROC) -> int:
    """Count the CPUs that this process may use, within its affinity and its cgroups' quotas.

    A fraction of a CPU counts as a whole one.
    """
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu", proc):
        v1_files = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        match _numbers(folder, "cpu.max") or _numbers(folder, *v1_files):
            case [quota, period] if quota > 0:  # v1 writes -1 for no quota
                cpus = min(cpus, math.ceil(quota / period))
    return cpus


@functools.cache
def _cgroups(controller: str, proc: Path) -> list[Path]:
    """Return the folder of this process's cgroup, and then those of the cgroups around it."""
    try:
        memberships, mounts = (
            os.fsdecode((proc / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo")
        )
    except OSError:  # not Linux
        return []
    rows = (line.split(":", 2) for line in memberships)
    paths = {name: Path(path) for _, listed, path in rows for name in listed.split(",")}
    is_v1 = controller in paths  # the one line of v2 names no controller
    own = paths.get(controller if is_v1 else "", Path("/"))
    for fields in map(str.split, mounts):
        root, mount, kind, options = Path(fields[3]), Path(fields[4]), fields[-3], fields[-1]
        if (kind == "cgroup" and controller in options.split(",")) if is_v1 else kind == "cgroup2":
            # A container may have only its own cgroup mounted, under the host's name for it.
            inner = own.relative_to(root) if own.is_relative_to(root) else Path()
            return [mount / each for each in (inner, *inner.parents)]
    return []


def _numbers(folder: Path, *files: str) -> list[int]:
    """Return the numbers in a cgroup's files, or none if a file is missing or says "max"."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for name in files for word in (folder / name).read_text().split()]
    return []
