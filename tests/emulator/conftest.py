from collections.abc import Callable, Iterator

import pytest

from .processes import Child


@pytest.fixture
def spawn() -> Iterator[Callable[..., Child]]:
    """Run `factory(*args)` in a child that ends with the test. Its assertions fail the test."""
    children: list[Child] = []

    def start(factory: Callable[..., object], *args: object, **kwargs: object) -> Child:
        children.append(Child(factory, *args, **kwargs))
        children[-1].result()
        return children[-1]

    yield start
    for child in children:
        child.kill()
