import os

import pytest

from mgekit.runtime.cpu_limit import get_cpu_limit

V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000", "cpu/a/cpu.cfs_period_us": "100000"}


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    """64 CPUs, of which the affinity mask allows 8."""
    monkeypatch.setattr(os, "sysconf", lambda name: 64, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "200000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/a/b", {"other/cpu.max": "100000 100000"}, 8),
        ("0::/outside/the/container", {"cpu.max": "100000 100000"}, 1),
        ("4:cpu,cpuacct:/", V1_PERIOD | {"cpu/cpu.cfs_quota_us": "100000"}, 1),
        ("4:cpu,cpuacct:/", V1_PERIOD | {"cpu/cpu.cfs_quota_us": "-1"}, 8),
        ("5:memory:/\n4:cpu,cpuacct:/a/b", V1_PERIOD | {"cpu/a/cpu.cfs_quota_us": "300000"}, 3),
    ],
)
def test_limit_is_the_smallest_quota_of_the_cgroup_path(tmp_path, membership, files, expected):
    contents = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert get_cpu_limit(str(tmp_path)) == expected


@pytest.mark.parametrize(("override", "expected"), [(1, 1), (8, 8), (128, 8)])
def test_python_cpu_count_only_lowers_the_limit(tmp_path, monkeypatch, override, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: override)
    monkeypatch.setattr(os, "process_cpu_count", lambda: override)
    assert get_cpu_limit(str(tmp_path)) == expected
