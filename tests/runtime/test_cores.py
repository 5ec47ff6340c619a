"""The default number of threads keeps within a container's quota."""

import os

import pytest

import opulate
from opulate.base import cores
from support.command import EDGES

V1 = "4:cpu,cpuacct:/docker/a\n3:memory:/other"
PERIOD = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 6),
        ("0::/", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/pod/a", {"pod/cpu.max": "300000 100000", "pod/a/cpu.max": "max 100000"}, 3),
        (V1, PERIOD | {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n"}, 4),
        (V1, PERIOD | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 6),
    ],
)
def test_the_quota_bounds_the_threads(membership, files, threads, tmp_path, monkeypatch):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    assert opulate.Session(opulate.load(EDGES), "numpy").threads == threads
