"""`usable_cores`: how many threads this process can keep busy."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores that it may run on, or fewer if a container's quota would throttle that many."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min([cores or 1, *_quotas()]), 1)


def _quotas() -> list[int]:
    """Whole cores, from the process's control group and each that holds it, in both versions."""
    try:
        lines = _MEMBERSHIP.read_text("utf-8", "replace").splitlines()
    except OSError:
        return []
    quotas = []
    for _, controllers, place in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(place.lstrip("/"))
        for folder in (_CGROUPS / controllers / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no such file, or "max"
                words = " ".join((folder / name).read_text("ascii") for name in names).split()
                quota, period = map(int, words)
                quotas += [quota // period] * (quota > 0)
    return quotas
