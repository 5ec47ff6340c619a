"""The official runtime as an oracle, where `OPULATE_OFFICIAL_PYTHON` names one."""

import atexit
import functools
import os

import numpy as np
import pytest

from opulate.converter.device.official import DeviceError as DeviceError
from opulate.converter.device.official import OfficialRuntime

PYTHON = os.environ.get("OPULATE_OFFICIAL_PYTHON")

needs_device = pytest.mark.skipif(not PYTHON, reason="OPULATE_OFFICIAL_PYTHON is not set")


@functools.cache
def _runtime():
    runtime = OfficialRuntime(PYTHON, seconds=10)
    atexit.register(runtime.close)
    return runtime


def run_on_device(model, inputs, threads=1):
    """The outputs of `model` for the arrays `inputs`, as a list."""
    return _runtime().run(model, list(map(np.asarray, inputs)), threads)
