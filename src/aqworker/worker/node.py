"""Facts about the machine that a worker runs on: its name there, and the CPUs it may use."""

import contextlib
import math
import os
import re
import socket
from pathlib import Path

from aqworker import names
from aqworker.errors import ImproperlyConfigured, read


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


def available_cpus() -> int:
    """Count the CPUs that this process may use, within its affinity and its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or no quota ("max")
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = min(cpus, math.ceil(quota / period))
    return cpus
