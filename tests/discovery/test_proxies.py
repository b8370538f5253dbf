"""Which proxies an engine registers with."""

import socket

import msgpack
import pytest
import zmq

from ascend_kv.base import config
from ascend_kv.base.net import Address
from ascend_kv.discovery import resolver
from ascend_kv.discovery.heartbeat import Heartbeat
from ascend_kv.discovery.registration import Beat, BeatReply, Registration, seal
from ascend_kv.errors import ConfigError
from tests.support import eventually, free_port

BEAT = Beat("D", "127.0.0.1:8200", "127.0.0.1:8200")


def proxies_of(proxy_ip, proxy_port=8001):
    keys = {"proxy_ip": proxy_ip, "proxy_port": proxy_port, "http_port": 8100}
    return " ".join(map(str, config.parse(Registration, keys).proxies))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (" proxy.svc ", "proxy.svc:8001"),
        ("::1", "[::1]:8001"),
        ("[::1]", "[::1]:8001"),
        ("a, b:9,", "a:8001 b:9"),
        ("[::1]:9,[::2]", "[::1]:9 [::2]:8001"),
        ("['a', 'b:9']", "a:8001 b:9"),
        (["192.0.2.1", " ", "[::1]:9"], "192.0.2.1:8001 [::1]:9"),
        ([], ""),
    ],
)
def test_proxy_ip_is_one_entry_or_several(given, meant):
    assert proxies_of(given) == meant


def test_proxy_port_is_needed_only_by_entries_without_a_port():
    assert (proxies_of("a:1,b:2", None), proxies_of("a", None)) == ("a:1 b:2", "")
    with pytest.raises(ConfigError, match="proxy_port must be set"):
        proxies_of("a:1,b", None)


@pytest.mark.parametrize("given", ["a b", "http://a", "a:0", "a:65536", "a:", "*", 5, [5]])
def test_a_bad_entry_is_refused(given):
    with pytest.raises(ConfigError, match="for proxy_ip"):
        proxies_of(given)


@pytest.fixture
def router(closing):
    def bind(*addresses):
        router = closing.enter_context(context.socket(zmq.ROUTER))
        router.linger, router.rcvtimeo = 0, 15000
        for address in addresses:
            router.bind(f"tcp://{address}")
        return router

    context = closing.enter_context(zmq.Context())
    return bind


def reply(router, draining=None, **fields):
    """Answers the next beat, and returns it."""
    identity, frame = router.recv_multipart()
    beat = msgpack.unpackb(frame)
    draining = beat.get("draining", False) if draining is None else draining
    answer = BeatReply(1, beat["boot"], beat["number"], "c" * 32, draining, **fields)
    router.send_multipart([identity, seal(answer, b"")])
    return beat


def test_a_name_is_followed_as_its_addresses_come_and_go(router, closing, monkeypatch, caplog):
    def look_up(*_, **__):
        if not (found := list(ips)):
            raise socket.gaierror("no such name")
        return [(socket.AF_INET6 if ":" in ip else socket.AF_INET, 0, 0, "", (ip, 0)) for ip in found]

    ips, port = [], free_port()
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(resolver, "_PERIOD_S", 0.01)
    first, second = router(f"127.0.0.1:{port}"), router(f"127.0.0.2:{port}")
    heartbeat = Heartbeat([Address("proxies.invalid", port)], [BEAT], b"")
    closing.callback(heartbeat.close)
    assert eventually(lambda: "does not resolve" in caplog.text)

    ips[:] = "::1", "127.0.0.1", "127.0.0.2"
    assert (first.poll(15000), second.poll(15000)) == (zmq.POLLIN, zmq.POLLIN)
    ips[:] = ["127.0.0.2"]
    assert eventually(lambda: list(heartbeat._connections) == [("127.0.0.2", port)])


def test_a_second_address_of_one_proxy_is_given_up(router, closing):
    addresses = [Address(ip, free_port()) for ip in ("127.0.0.1", "127.0.0.2")]
    proxy = router(*addresses)
    proxy.router_handover = True
    heartbeat = Heartbeat(addresses, [BEAT], b"")
    closing.callback(heartbeat.close)
    assert eventually(lambda: reply(proxy, proxy="a" * 32) and len(heartbeat._connections) == 1)


def test_a_proxy_of_the_first_release_does_not_undo_anothers_drain(router, closing):
    addresses = [Address(ip, free_port()) for ip in ("127.0.0.1", "127.0.0.2")]
    old, new = map(router, addresses)
    closing.callback(Heartbeat(addresses, [BEAT], b"").close)
    assert eventually(lambda: reply(new, draining=True, proxy="a" * 32).get("draining"))
    assert eventually(lambda: reply(old, draining=False).get("draining"))
    assert eventually(lambda: reply(new, proxy="a" * 32).get("drained"))
    assert reply(old, draining=False)["draining"]


def test_a_router_that_never_answers_is_left_first_and_given_time_to_forget(router, closing):
    address = Address("127.0.0.1", free_port())
    silent, heartbeat = router(address), Heartbeat(address, [BEAT], b"")
    closing.callback(heartbeat.close)
    silent.recv_multipart()
    assert not heartbeat.drain_for_good()
    assert eventually(lambda: msgpack.unpackb(silent.recv_multipart()[1]).get("leaving"))
