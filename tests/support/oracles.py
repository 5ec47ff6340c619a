"""Python 3.10 gets older releases of two oracles, which are themselves wrong in places."""

from importlib.metadata import version

import pytest


def unless_old(package, fault):
    """Skips on release 1.23 and earlier, which has `fault`."""
    release = tuple(map(int, version(package).split(".")[:2]))
    return pytest.mark.skipif(release <= (1, 23), reason=f"this {package} {fault}")
