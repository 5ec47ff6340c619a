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


@pytest.mark.parametrize("gibibytes", [3, 5])  # an instruction reaches 2 on x86, and 4 on Arm
def test_a_large_mapping_does_not_part_a_kernel_from_its_constants(gibibytes, tmp_path):
    done = python(
        Path(__file__).with_name("split_address_space.py"), tmp_path / "sparse", gibibytes << 30
    )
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
