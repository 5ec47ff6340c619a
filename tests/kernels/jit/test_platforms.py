"""What differs from one system to the next."""

import platform
import re
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from opulate.kernels.jit import target
from support.command import python

from .listing import listing_for


def test_code_for_windows_may_be_any_distance_from_what_it_refers_to():
    windows = target.describe("x86_64-pc-windows-msvc", "znver3", "", {"avx2", "fma"})
    assert re.findall(r".*\(%rip\)|callq\s+[^*\s].*", listing_for(windows)) == []


def test_code_for_windows_has_no_unwind_tables():
    """The tables' 32-bit offsets make the linker abort if sections are far apart or unordered."""
    windows = target.describe("x86_64-pc-windows-msvc", "znver3", "", {"avx2", "fma"})
    assert ".seh_proc" not in listing_for(windows)


SPLIT_ADDRESS_SPACE = """
import mmap, sys
import numpy as np
import opulate

def check(op, function):
    builder, x = opulate.Builder(), np.linspace(1, 2, 64, dtype=np.float32)
    model = builder.finish(y=builder.add(op, builder.input("x", x.shape)))
    session = opulate.Session(model, "jit", 1)
    assert [step.provider for step in session.profile([x], runs=1)] == ["jit"]
    np.testing.assert_allclose(session.run([x])["y"], function(x), atol=1e-6)

def new_page():
    options = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    pages.append(mmap.mmap(-1, mmap.PAGESIZE, **options))
    return np.frombuffer(pages[-1], np.uint8).ctypes.data

pages = []
check("Abs", np.abs)
near = new_page()
data_set = np.memmap(sys.argv[1], np.uint8, "w+", shape=int(sys.argv[2]))
while abs(new_page() - near) < data_set.size and len(pages) < 50_000:
    pass
pages[0].close()  # the only free page on this side of the data set
check("Sin", np.sin)
"""


@pytest.mark.parametrize("gibibytes", [3, 5])  # an instruction reaches 2 on x86, and 4 on Arm
def test_a_large_mapping_does_not_part_a_kernel_from_its_constants(gibibytes, tmp_path):
    done = python("-c", SPLIT_ADDRESS_SPACE, tmp_path / "sparse", gibibytes << 30)
    (tmp_path / "sparse").unlink()
    assert done.code == 0, done.err


@pytest.mark.parametrize(("capabilities", "has_sdot"), [(0x10119FFF, True), (0x8FF, False)])
def test_on_arm_linux_the_system_says_whether_there_is_sdot(capabilities, has_sdot, monkeypatch):
    """The two values of AT_HWCAP differ in asimddp, which is bit 20."""
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "generic")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: {"neon": True})
    monkeypatch.setattr(target, "_linux_capabilities", lambda: capabilities)
    host = target._target.__wrapped__("host")
    assert ("sdot" in listing_for(host)) == has_sdot


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "aarch64"), reason="needs Arm")
def test_sdot_is_chosen_where_this_processor_has_it():
    has_sdot = "asimddp" in Path("/proc/cpuinfo").read_text()
    assert (target.current_target().dot == "sdot") == has_sdot
