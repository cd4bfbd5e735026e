"""The number of CPUs that this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from itertools import accumulate

#: The files with the quota and the period, under the root of cgroup v2 and of cgroup v1.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def get_cpu_limit(root: str = "/") -> int | None:
    """Return the number of usable CPUs, or None if the process may use the whole machine.

    Back ends count the machine's cores, and so oversubscribe a container or a `taskset`.
    """
    # `os.cpu_count` follows PYTHON_CPU_COUNT, and so is not the machine's count.
    machine_count = os.sysconf("SC_NPROCESSORS_ONLN") if hasattr(os, "sysconf") else os.cpu_count()
    limits = [os.process_cpu_count() or 1, *_read_cgroup_quotas(root)]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return min(limits) if min(limits) < (machine_count or 1) else None


def get_usable_cpu_count() -> int:
    return get_cpu_limit() or os.process_cpu_count() or 1


def _read_cgroup_quotas(root: str) -> Iterator[int]:
    """Yield the CPU quota of this process's cgroup, and of each ancestor that has one."""
    try:
        memberships = _read_text(root, "proc/self/cgroup").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            hierarchy = os.path.join(root, "sys/fs/cgroup", controller)
            for directory in accumulate(path.split("/")[1:], os.path.join, initial=hierarchy):
                # The files are missing, or the quota is "max".
                with contextlib.suppress(OSError, ValueError):
                    fields = [_read_text(directory, name) for name in _QUOTA_FILES[controller]]
                    quota, period = map(int, " ".join(fields).split())
                    if quota > 0:
                        yield math.ceil(quota / period)


def _read_text(directory: str, name: str) -> str:
    with open(os.path.join(directory, name), encoding="utf-8", errors="surrogateescape") as file:
        return file.read()
