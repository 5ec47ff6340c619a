"""The official runtime as an oracle that may crash or hang without taking the tests along."""

import atexit
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

PYTHON = os.environ.get("OPULATE_OFFICIAL_PYTHON")

needs_device = pytest.mark.skipif(not PYTHON, reason="OPULATE_OFFICIAL_PYTHON is not set")


class DeviceError(Exception):
    """The official runtime refused the model, crashed or hung."""


@functools.cache
def _server():
    script = Path(__file__).with_name("device_server.py")
    pipe = subprocess.PIPE
    server = subprocess.Popen([PYTHON, script], stdin=pipe, stdout=pipe, text=True)
    atexit.register(server.communicate)
    return server


def run_on_device(model, inputs):
    """The outputs of `model` for the arrays `inputs`, as a list."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "model.ms").write_bytes(model.to_bytes())
        np.savez(folder / "inputs.npz", *(np.array(value, order="C") for value in inputs))
        print(folder, file=_server().stdin, flush=True)
        status = int(_server().stdout.readline())
        if status:
            log = (folder / "log").read_text(errors="replace").splitlines()
            reason = next((line for line in log if "ERROR" in line), "")
            raise DeviceError(f"signal {status & 127}" if status & 127 else reason[-160:])
        with np.load(folder / "outputs.npz") as outputs:
            return list(outputs.values())
