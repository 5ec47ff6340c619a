import os

import numpy as np
import pytest

import opulate
from support.command import python

PRELUDE = """
import os, signal, threading, time, numpy as np, opulate
from concurrent.futures import ThreadPoolExecutor

builder = opulate.Builder()
y = builder.input("x", (256, 256))
for _ in range(8):
    y = builder.add("MatMulFusion", y, np.roll(np.eye(256, dtype=np.float32), 1, 1))
session = opulate.Session(builder.finish(y=y), "jit", threads=4)
x = np.random.default_rng(0).random((256, 256), np.float32)

def is_right():
    return np.array_equal(session.run([x])["y"], np.roll(x, 8, 1))

assert is_right() and threading.active_count() == 4
"""


def run(code):
    result = python("-W", "ignore", "-c", PRELUDE + code)
    assert result.code == 0, result.err


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_in_the_middle_of_a_run_gets_workers_of_its_own():
    run("""
threading.Thread(target=lambda: [is_right() for _ in range(10**6)], daemon=True).start()
for _ in range(5):
    if not (child := os.fork()):
        os._exit(0 if is_right() and threading.active_count() == 4 else 1)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
""")


@pytest.mark.skipif(os.name != "posix", reason="needs timers")
def test_a_session_survives_ctrl_c():
    run("""
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in np.linspace(1e-5, 5e-3, 40):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            session.run([x])
    except KeyboardInterrupt:
        assert is_right()
""")


@pytest.mark.skipif(os.name != "posix", reason="needs timers")
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_long_run_part_of_the_way_through(threads):
    run(f"""
from opulate.runtime.link import Linked

builder, shift = opulate.Builder(), np.roll(np.eye(512, dtype=np.float32), 1, 1)
y, shift = builder.input("x", (2048, 512)), opulate.Tensor.constant(shift)
for _ in range(100):
    y = builder.add("MatMulFusion", y, shift)
session = opulate.Session(builder.finish(y=y), "jit", {threads})
x, shares = np.random.default_rng(0).random((2048, 512), np.float32), []

def interrupt(number, frame):
    while frame and frame.f_code is not Linked._run_native.__code__:
        frame = frame.f_back
    if frame and frame.f_locals["at"]:
        signal.setitimer(signal.ITIMER_REAL, 0)
        shares.append(frame.f_locals["at"] / frame.f_locals["end"])
        raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
try:
    session.run([x])
except KeyboardInterrupt:
    pass
assert shares[0] < 0.5
assert np.array_equal(session.run([x])["y"], np.roll(x, 100, 1))
""")


def test_a_program_taken_in_stretches_gives_the_same():
    run("""
from opulate.kernels.jit import team

team._CYCLES_PER_CALL = 1
session = opulate.Session(builder.finish(y=y), "jit", threads=4)
assert all(is_right() for _ in range(10))
with ThreadPoolExecutor(1) as pool:
    assert pool.submit(is_right).result()
""")


def test_workers_go_to_sleep_between_runs():
    run("""
import sys
def are_asleep():
    frames = [f for id, f in sys._current_frames().items() if id != threading.get_ident()]
    return all("team" not in frame.f_locals for frame in frames)
for _ in range(3000):
    if are_asleep():
        break
    time.sleep(0.01)
assert are_asleep()
""")


@pytest.mark.parametrize("threads", [2, 3, 7, 64])
def test_the_number_of_threads_does_not_change_a_bit(threads):
    random, builder = np.random.default_rng(0), opulate.Builder()
    y = builder.input("x", (1, 61, 57, 24))
    for shape, group in ((80, 1, 1, 24), 1), ((80, 3, 3, 1), 80), ((24, 3, 3, 80), 1):
        y = builder.add("Conv2DFusion", y, random.normal(size=shape), group=group, pad_mode="SAME")
    model, x = builder.finish(y=y), [random.normal(size=(1, 61, 57, 24))]
    session, wanted = (
        opulate.Session(model, "jit", threads),
        opulate.Session(model, "jit", 1).run(x),
    )
    for _ in range(20):
        np.testing.assert_array_equal(session.run(x)["y"], wanted["y"])
