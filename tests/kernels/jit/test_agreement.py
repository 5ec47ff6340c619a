"""Compiled kernels give what numpy's do, at every vector width."""

from dataclasses import replace

import numpy as np
import pytest

import opulate
from opulate.kernels.jit import target
from opulate.kernels.jit.ir import I8, I16, I32
from opulate.kernels.jit.products import Product
from support.sketch import FLOAT_KINDS, INTEGER_KINDS, assert_agree, sketch

from .listing import listing_for

KINDS = FLOAT_KINDS + INTEGER_KINDS
HOST = target.current_target()


def by_name(kind):
    return kind.__name__


def check(kind, seed):
    model, feeds = sketch(kind, seed)
    session = opulate.Session(model, "jit", threads=1 + seed % 3)
    wanted = opulate.Session(model, "numpy").run(feeds)
    # This leaves other numbers in every buffer.
    session.run([np.full_like(x, 0 if x.dtype == np.int32 else 100) for x in feeds])
    assert_agree(session.run(feeds), wanted, f"seed {seed}")
    reasons = {reason for step in session.profile(feeds, runs=1) for reason in step.declined}
    assert reasons <= {"jit: its table stays narrow"}


@pytest.mark.parametrize("kind", KINDS, ids=by_name)
def test_on_the_host(kind):
    for seed in range(8):
        check(kind, seed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS, ids=by_name)
def test_further_on_the_host(kind):
    for seed in range(8, 24):
        check(kind, seed)


@pytest.mark.parametrize("kind", KINDS, ids=by_name)
def test_briefly(kind):
    """Few enough for an emulator, on two and three threads."""
    for seed in (1, 2, 4, 5) if kind in INTEGER_KINDS else (1,):
        check(kind, seed)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["avx2", "baseline"])
@pytest.mark.parametrize("kind", KINDS, ids=by_name)
def test_in_a_narrower_form(kind, form, monkeypatch):
    if form == "avx2" and HOST.lanes < 8:
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setenv("OPULATE_JIT_TARGET", form)
    for seed in range(100, 105):
        check(kind, seed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS, ids=by_name)
def test_with_the_tiles_of_avx512(kind, monkeypatch):
    """LLVM splits the vectors for a CPU that lacks it, so the same IR runs anywhere."""
    wide = replace(HOST, lanes=16, registers=32, dot="portable")
    monkeypatch.setattr(target, "_target", lambda name: wide)
    for seed in range(200, 203):
        check(kind, seed)


@pytest.mark.slow
@pytest.mark.parametrize("instruction", ["vnni", "sdot"])
@pytest.mark.parametrize("kind", INTEGER_KINDS, ids=by_name)
def test_operands_are_packed_for_dot_product_instructions(kind, instruction, monkeypatch):
    """With the instruction spelt out as its manual defines it."""

    def accumulate(self, total, left, right):
        element, group = (I8, 4) if self.weight_dtype == "int8" else (I16, 2)
        is_unsigned = instruction == "vnni" and element == I8
        a = left.view(element).convert(I32, unsigned=is_unsigned)
        products = a * right.view(element).convert(I32)
        return sum((products.shuffle(range(i, a.type.lanes, group)) for i in range(group)), total)

    # The extra comma keeps this code out of other tests' cache entries.
    pretended = replace(HOST, dot=instruction, features=f"{HOST.features},")
    monkeypatch.setattr(target, "_target", lambda name: pretended)
    monkeypatch.setattr(Product, "accumulate", accumulate)
    for seed in range(300, 308):
        check(kind, seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("triple", "cpu", "present", "instructions"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", {"dotprod"}, ["fmla", "sdot"]),
        ("arm64-apple-darwin", "apple-m1", set(), ["fmla", "sdot"]),
        ("aarch64-unknown-linux-gnu", "cortex-a53", set(), ["fmla", "smull"]),
        ("x86_64-pc-windows-msvc", "alderlake", {"avx2", "fma", "avxvnni"}, ["vpdpbusd"]),
        (
            "x86_64-unknown-linux-gnu",
            "znver4",
            {"avx512f", "avx512bw", "avx512vl", "avx512vnni"},
            ["zmm", "vfmadd", "vpdpbusd", "vpdpwssd"],
        ),
        (
            "x86_64-unknown-linux-gnu",
            "skylake-avx512",
            {"avx512f", "avx512bw", "avx512vl"},
            ["zmm", "vpmaddwd"],
        ),
    ],
)
def test_it_compiles_for_other_processors(triple, cpu, present, instructions):
    listing = listing_for(target.describe(triple, cpu, "", present), KINDS)
    assert [name for name in instructions if name not in listing] == []
