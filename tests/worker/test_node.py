"""The CPUs and memory that a container allows."""

import os

import pytest

from aqworker.worker import node

V1 = "5:memory:/m\n4:cpu,cpuacct:{path}\n3:cpuset:/s\n0::/\n", "cgroup cgroup rw,cpu,cpuacct"
V2 = "0::{path}\n", "cgroup2 cgroup2 rw,nsdelegate"


def v1(quota, folder="."):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("version", "path", "root", "files", "cpus"),
    [
        (V1, "/docker/abc", "/docker/abc", v1(200_000), 2),
        (V1, "/", "/", v1(-1), 8),
        (V1, "/pod/abc", "/", v1(-1, "pod/abc") | v1(300_000, "pod"), 3),
        (V1, "/", "/", v1(10_000), 1),
        (V2, "/", "/", {"cpu.max": "150000 100000"}, 2),
        (V2, "/", "/", {"cpu.max": "max 100000"}, 8),
        (V2, "/", "/", {"cpu.max": "6400000 100000"}, 8),
        (V2, "/a/b:c", "/", {"a/b:c/cpu.max": "400000 100000", "a/cpu.max": "500000 100000"}, 4),
        (V2, "/a/b", "/", {"a/b/cpu.max": "max 100000", "a/cpu.max": "100000 50000"}, 2),
        (V2, "/elsewhere", "/a", {"cpu.max": "300000 100000"}, 3),
        (V2, "/", "/", {}, 8),
    ],
)
def test_the_tightest_quota_counts(tmp_path, monkeypatch, version, path, root, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name, text in files.items():
        (file := tmp_path / "mount" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(version[0].format(path=path))
    (tmp_path / "mountinfo").write_text(
        f"38 29 0:34 / {tmp_path}/cpuset rw - cgroup cgroup rw,cpuset\n"
        f"39 29 0:35 {root} {tmp_path}/mount rw shared:9 - {version[1]}\n"
    )
    assert node.available_cpus(tmp_path) == cpus


def test_without_cgroups_the_affinity_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 7}, raising=False)
    assert node.available_cpus(tmp_path) == 3


@pytest.mark.parametrize(("limit", "share"), [(1000, 0.75), (9223372036854771712, None)])
def test_memory_is_measured_under_cgroup_v1(tmp_path, limit, share):
    (tmp_path / "memory.stat").write_text("shmem 1\ntotal_cache 9\ntotal_rss 700\ntotal_shmem 50\n")
    (tmp_path / "memory.limit_in_bytes").write_text(f"{limit}\n")
    assert node.memory_in_use(tmp_path) == share
