import pytest

from support.forms import Draw


@pytest.fixture
def d():
    return Draw(seed=0)
