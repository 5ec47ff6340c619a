import os
import shutil
import sys
import tempfile

import numpy as np
import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests import onnxruntime by themselves

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Compile into a folder of this run's own, which its workers inherit."""
    if "OPULATE_CACHE_DIR" not in os.environ:
        folder = os.environ["OPULATE_CACHE_DIR"] = tempfile.mkdtemp(prefix="opulate-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True)
def _reseeded(request):
    """A module's generator starts afresh, so that no test's values depend on those before it."""
    for module in filter(None, (request.module, sys.modules.get("support.onnx_text"))):
        for value in vars(module).values():
            if isinstance(value, np.random.Generator):
                value.bit_generator.state = np.random.PCG64(0).state
