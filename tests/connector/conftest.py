from collections.abc import Callable, Iterator

import pytest

from .processes import Nursery


@pytest.fixture(scope="session")
def nurseries(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[[str], Nursery]]:
    """The nursery of a vLLM version that can run engines. Whoever starts engines must kill them."""
    started: dict[str, Nursery] = {}

    def nursery(version: str) -> Nursery:
        if version not in started:
            folder = tmp_path_factory.mktemp(f"vllm-{version}-")
            started[version] = Nursery(version, folder, preloaded=["preload"])
        return started[version]

    yield nursery
    for each in started.values():
        each.close()
