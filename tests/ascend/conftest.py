import pytest

from .nursery import Nursery


@pytest.fixture(scope="session")
def ascend(tmp_path_factory):
    """Gives the nursery of a release line. Whoever starts engines must kill them."""
    started = {}

    def nursery(line):
        if line not in started:
            started[line] = Nursery(line, tmp_path_factory.mktemp(f"ascend-{line}-"))
        return started[line]

    yield nursery
    for each in started.values():
        each.close()


@pytest.fixture
def nursery(ascend, line):
    """For a test with the parameter `line`, whose engines end with it."""
    yield ascend(line)
    ascend(line).kill_children()
