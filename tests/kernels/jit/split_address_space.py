"""Compile a kernel on each side of a large mapping. Arguments: a scratch file and its size."""

import mmap
import sys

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
try:
    while abs(new_page() - near) < data_set.size and len(pages) < 50_000:
        pass
except OSError:  # under Wine each page takes a file, and compiling needs a few
    del pages[-100:]
pages[0].close()  # the only free page on this side of the data set
check("Sin", np.sin)
