"""Joining, leaving and draining, and who may do that."""

import signal
import time

import msgpack
import pytest
import zmq

from ascend_kv.discovery.access import admin_token
from tests.support import eventually, free_port

from .engines import generate, pausing, replying, text_of, waiting
from .proxies import COMPLETE, events_in, finish, text_in

ASK = {"prompt": "Hello"}
EXPECTED = text_of(generate(b"Hello", 16))
SECRET = "correct horse battery staple"


@pytest.fixture
def zmq_socket(closing):
    def connect(port, kind=zmq.DEALER):
        socket = closing.enter_context(context.socket(kind))
        socket.linger, socket.rcvtimeo = 0, 15000
        (socket.connect if kind == zmq.DEALER else socket.bind)(f"tcp://127.0.0.1:{port}")
        return socket

    context = closing.enter_context(zmq.Context())
    return connect


def plain_frame(engine, **changes):
    return msgpack.packb(
        {"type": engine.role, "http_address": engine.address, "zmq_address": "kv:1"} | changes
    )


@pytest.mark.slow
def test_a_plain_frame_joins_and_silence_leaves(proxy, fleet, engine, zmq_socket):
    """The engine's HTTP answers throughout. Its waiting request moves, and its stalled stream ends."""
    fleet("P")
    d = engine("D")
    d.script = [pausing(1), waiting]
    zmq_socket(proxy.register_port).send(plain_frame(d))
    last_beat = time.monotonic()
    assert eventually(lambda: proxy.answers("/readiness"), timeout_s=5)
    stream = proxy.send(COMPLETE, ASK | {"stream": True}).getresponse()
    client = proxy.send(COMPLETE, ASK)
    assert eventually(lambda: len(d.seen) == 2)
    assert "___decode_addr_kv:1_" in d.seen[0][0]["X-Request-Id"]
    fleet("D")
    assert eventually(lambda: proxy.states()[d.address] == "gone")
    assert 6 < time.monotonic() - last_beat < 10
    assert text_in(finish(client)[1]) == EXPECTED
    assert "its heartbeat stopped" in events_in(stream.read())[-1]["error"]["message"]


def test_malformed_frames_are_counted_and_dropped(proxy, fleet, engine, zmq_socket):
    d, before = engine("D"), proxy.metrics()
    frames = [
        b"",
        b"\xc1",
        b"\x91" * 4000,
        msgpack.packb([1]),
        msgpack.packb({"type": "D"}),
        plain_frame(d, type="X"),
        plain_frame(d, http_address=8000),
        plain_frame(d, http_address="127.0.0.1"),
        plain_frame(d, http_address=f"user@{d.address}"),
        plain_frame(d, zmq_address="a:1\r\nX-Injected: 1"),
        plain_frame(d, has_book=True, zmq_address="nowhere"),
    ]
    dealer = zmq_socket(proxy.register_port)
    for frame in [*frames, plain_frame(d, version=2)]:
        dealer.send(frame)
    assert eventually(lambda: (proxy.metrics() - before)["dropped_frames:version"])
    assert (proxy.metrics() - before)["dropped_frames:malformed"] == len(frames)
    assert "sent version 2; ours is 1" in proxy.log.read_text()
    assert not proxy.states()
    fleet("P")


def test_after_a_goodbye_requests_finish_and_no_more_come(proxy, fleet):
    _, d = fleet("PD")
    d.script = [waiting]
    client = proxy.send(COMPLETE, ASK)
    assert eventually(lambda: d.seen)
    d.say_goodbye()
    assert eventually(lambda: proxy.states()[d.address] == "gone", timeout_s=5)
    assert proxy.fetch(COMPLETE, ASK)[0] == 503
    d.gate.set()
    assert text_in(finish(client)[1]) == EXPECTED


@pytest.mark.parametrize("role", "PD")
def test_a_drain_waits_for_its_own_instance_only(proxy, fleet, role):
    """A P is needed until its KV has been pulled."""
    p1, p2, d1, d2 = fleet("PPDD")
    d1.script, d2.script = [waiting], [waiting]
    first = proxy.send(COMPLETE, ASK)
    assert eventually(lambda: d1.seen)
    leaver = {"P": p1, "D": d1}[role]
    drain = proxy.drain(leaver.address)
    assert eventually(lambda: proxy.states()[leaver.address] == "draining")
    second = proxy.send(COMPLETE, ASK)
    assert eventually(lambda: d2.seen and p2.seen)
    d1.gate.set()
    assert b'"drained"' in finish(drain)[1]
    for _ in range(4):
        assert proxy.fetch(COMPLETE, ASK)[0] == 200
    d2.gate.set()
    assert (text_in(finish(first)[1]), text_in(finish(second)[1]), len(leaver.seen)) == (
        EXPECTED,
        EXPECTED,
        1,
    )
    assert b'"serving"' in finish(proxy.drain(leaver.address, "DELETE"))[1]
    assert finish(proxy.drain("127.0.0.1:1"))[0] == 404


@pytest.mark.parametrize("secret", [None, SECRET])
def test_a_restarted_proxy_has_lost_nothing(own_proxy, fleet, secret):
    proxy = own_proxy(secret=secret)
    *_, drained = fleet("PDD", at=proxy)
    finish(proxy.drain(drained.address))
    states = proxy.states()
    proxy.kill()
    proxy.start()
    assert eventually(lambda: proxy.states() == states)
    assert text_in(proxy.fetch(COMPLETE, ASK)[1]) == EXPECTED


def test_flags_need_no_heartbeat_and_sigterm_lets_requests_finish(own_proxy, engine):
    p, port = engine("P"), free_port()
    proxy = own_proxy("--prefill", f"http://{p.address}/v1/", "--decode", f"127.0.0.1:{port}", "--json")
    assert not proxy.answers("/readiness")
    d = engine("D", port)
    assert eventually(lambda: proxy.answers("/readiness"))
    d.script = [waiting]
    client = proxy.send(COMPLETE, ASK)
    assert eventually(lambda: d.seen)
    assert "addr" not in d.seen[0][0]["X-Request-Id"]
    proxy.process.send_signal(signal.SIGTERM)
    assert eventually(lambda: not proxy.answers("/health"))
    d.gate.set()
    assert text_in(finish(client)[1]) == EXPECTED
    assert proxy.process.wait(15) == 0


def test_peers_without_the_secret_can_neither_join_nor_administer(own_proxy, fleet, engine, zmq_socket):
    proxy = own_proxy(secret=SECRET)
    p, d = fleet("PD", at=proxy)
    zmq_socket(proxy.register_port).send(plain_frame(d, leaving=True))
    assert eventually(lambda: proxy.metrics()["dropped_frames:unauthenticated"] == 1)
    engine("D", secret="another").join(proxy.register_port)
    assert eventually(lambda: proxy.metrics()["dropped_frames:unauthenticated"] > 1)
    for headers in ({}, {"Authorization": "Bearer another"}, {"Authorization": "Bearer \xff"}):
        assert proxy.fetch("/status", headers=headers)[0] == 401
        assert proxy.fetch(f"/drain?instance={d.address}", b"", headers)[0] == 401
    assert (
        proxy.fetch("/status", headers={"Authorization": f"Bearer {admin_token(SECRET.encode())}"})[0] == 200
    )
    assert proxy.states() == {p.address: "serving", d.address: "serving"}

    d.script = [replying(500, "{}")]
    assert proxy.fetch(COMPLETE, ASK, {"Authorization": "Bearer client-key"})[0] == 500
    assert p.leases[0].wait(10)
    shown = proxy.log.read_text() + proxy.fetch("/metrics")[1].decode()
    for hidden in (SECRET, "client-key", p.leases[0].ticket["id"], p.leases[0].ticket["signature"]):
        assert hidden not in shown


def test_a_recorded_registration_is_useless(own_proxy, engine, zmq_socket):
    proxy, tap_port = own_proxy(secret=SECRET), free_port()
    tap, dealer = zmq_socket(tap_port, zmq.ROUTER), zmq_socket(proxy.register_port)
    d = engine("D", secret=SECRET).join(tap_port)
    while not proxy.states():
        identity, recorded = tap.recv_multipart()
        dealer.send(recorded)
        tap.send_multipart([identity, dealer.recv()])
    d.say_goodbye()
    while "leaving" not in msgpack.unpackb(goodbye := tap.recv_multipart()[1]):
        pass
    dealer.send(goodbye)
    assert eventually(lambda: not proxy.states())

    dealer.send(recorded)
    dealer.send(recorded.replace(b"127.0.0.1", b"127.0.0.2"))
    assert eventually(lambda: proxy.metrics()["dropped_frames:unauthenticated"])
    assert not proxy.states()

    proxy.kill()
    proxy.start()
    dealer = zmq_socket(proxy.register_port)
    dealer.send(recorded)
    assert msgpack.unpackb(dealer.recv())["again"]
    assert not proxy.states()
