import pytest

from tests.support import eventually

from .engines import Engine
from .proxies import Proxy


@pytest.fixture(scope="session")
def shared_proxy(tmp_path_factory):
    proxy = Proxy(tmp_path_factory.mktemp("proxy") / "log")
    yield proxy
    proxy.kill()


@pytest.fixture
def proxy(shared_proxy):
    """The shared proxy, with no instance registered. A test must leave no request in progress."""
    yield shared_proxy
    assert eventually(lambda: not shared_proxy.states() and not shared_proxy.metrics()["active_requests"])


@pytest.fixture
def own_proxy(tmp_path, closing):
    def start(*flags, **options):
        proxy = Proxy(tmp_path / "log", *flags, **options)
        closing.callback(proxy.kill)
        return proxy

    return start


@pytest.fixture
def engine(closing):
    def start(*args, **options):
        engine = Engine(*args, **options)
        closing.callback(engine.close)
        return engine

    return start


@pytest.fixture
def fleet(proxy, engine):
    """`fleet("PDD")` gives engines that are serving behind `proxy`, or behind `at`."""

    def start(roles, at=proxy, recomputes=False, prefills=True, beat=None, **options):
        engines = [engine(role, secret=at.secret, **options) for role in roles]
        for each in engines:
            each.join(at.register_port, recomputes=recomputes, prefills=prefills, **beat or {})
            assert eventually(lambda each=each: at.states().get(each.address) == "serving")
        return engines

    return start
