"""Facts about the machine that a worker runs on: its name there, and the CPUs it may use."""

import contextlib
import math
import os
import re
import socket
from pathlib import Path

from aqworker.errors import ImproperlyConfigured


def node_name(pattern: str | None) -> str:
    """Expand `-n`: %h is the host, %n its first part and %d its domain."""
    host = socket.gethostname()
    short, _, domain = host.partition(".")
    values = {"%h": host, "%n": short, "%d": domain, "%i": "0", "%I": "", "%%": "%"}

    def expand(match: re.Match[str]) -> str:
        if match[0] not in values:
            raise ImproperlyConfigured(
                f"the node name {pattern!r} has {match[0]!r}. It can use {', '.join(values)}"
            )
        return values[match[0]]

    name, _, place = re.sub("%.?", expand, (pattern or "").strip()).rpartition("@")
    return f"{name or 'aqworker'}@{place or host}"


def available_cpus() -> int:
    """Count the CPUs that this process may use, within its affinity and its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or no quota ("max")
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = min(cpus, math.ceil(quota / period))
    return cpus
