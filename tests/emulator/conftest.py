from functools import partial

import pytest

from .peers import Reporting


@pytest.fixture
def spawn(spawn):
    return partial(spawn, Reporting)
