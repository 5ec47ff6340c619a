import os
import shutil
import tempfile

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Compile into a folder of this run's own, which its workers inherit."""
    if "OPULATE_CACHE_DIR" not in os.environ:
        folder = os.environ["OPULATE_CACHE_DIR"] = tempfile.mkdtemp(prefix="opulate-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
