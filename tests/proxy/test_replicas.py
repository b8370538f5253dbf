"""Two proxies in front of one fleet."""

import signal
import threading

import pytest

from ascend_kv.base.net import Address
from ascend_kv.discovery.heartbeat import Heartbeat
from ascend_kv.discovery.registration import Beat
from tests.support import eventually

from .engines import waiting
from .proxies import COMPLETE, Proxy, finish

ASK = {"prompt": "Hello"}
SECRET = "correct horse battery staple"


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    started = [Proxy(tmp_path_factory.mktemp("replica") / "log", secret=SECRET) for _ in range(2)]
    yield started
    for proxy in started:
        proxy.kill()


@pytest.fixture
def join(replicas, engine, closing):
    def start(role, roles=None, proxies=replicas, **options):
        started = engine(role, secret=SECRET)
        beats = [Beat(each, started.address, started.kv_address) for each in roles or role]
        addresses = [Address("localhost", proxy.register_port) for proxy in proxies]
        started.heartbeat = Heartbeat(addresses, beats, SECRET.encode(), **options)
        assert eventually(lambda: states_of(started, proxies) == {"serving"})
        return started

    assert eventually(lambda: not any(proxy.states() for proxy in replicas))
    return start


def states_of(engine, proxies):
    return {proxy.states().get(engine.address) for proxy in proxies}


def test_a_drain_waits_for_the_other_proxys_request_and_either_undoes_it(replicas, join):
    """The request is still at P, so only the second proxy knows that it will come to D."""
    (first, second), p, d = replicas, join("P"), join("D")
    assert first.fetch(COMPLETE, ASK)[0] == 200
    p.script = [waiting]
    client = second.send(COMPLETE, ASK)
    assert eventually(lambda: len(p.seen) == 2)

    drain = first.drain(d.address)
    assert eventually(lambda: states_of(d, replicas) == {"draining"})
    assert not eventually(lambda: states_of(d, replicas) != {"draining"}, timeout_s=0.5)
    p.gate.set()
    assert b'"drained"' in finish(drain)[1]
    assert (len(d.sent), finish(client)[0]) == (2, 200)

    assert b'"serving"' in finish(second.drain(d.address, "DELETE"))[1]
    assert eventually(lambda: states_of(d, replicas) == {"serving"})
    assert not any(proxy.metrics()["dropped_frames:replayed"] for proxy in replicas)


def test_a_stopping_engine_drains_both_its_roles_for_good(replicas, join):
    is_idle = threading.Event()
    both = join("P", roles="PD", has_work=lambda: not is_idle.is_set())
    assert not both.heartbeat.drain_for_good()
    assert eventually(lambda: states_of(both, replicas) == {"draining"})
    assert finish(replicas[0].drain(both.address, "DELETE"))[0] == 409
    is_idle.set()
    assert eventually(both.heartbeat.drain_for_good)
    assert eventually(lambda: all(each.metrics()["instances:P:drained"] for each in replicas))


@pytest.mark.slow
def test_an_engine_waits_for_what_a_stopping_proxy_has_yet_to_send(own_proxy, join):
    proxy = own_proxy(secret=SECRET)
    p, d = (join(role, proxies=[proxy]) for role in "PD")
    p.script = [waiting]
    client = proxy.send(COMPLETE, ASK)
    assert eventually(lambda: p.seen)
    proxy.process.send_signal(signal.SIGTERM)
    assert eventually(lambda: not proxy.answers("/health"))
    assert not eventually(d.heartbeat.drain_for_good, timeout_s=1)
    p.gate.set()
    assert finish(client)[0] == 200
    assert eventually(d.heartbeat.drain_for_good)
