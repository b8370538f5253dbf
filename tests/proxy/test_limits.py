import socket

import pytest

from ascend_kv.proxy.listener import MAX_BODY_BYTES
from tests.support import eventually

from .engines import replying, waiting
from .proxies import COMPLETE, finish

FEW_DESCRIPTORS = ["sh", "-c", 'ulimit -n 160 && exec "$@"', "-"]  # 40 connections, and 30 requests
ASK = {"prompt": "Hello"}


def test_a_prompt_of_a_million_tokens_is_served(proxy, fleet):
    p, d = fleet("PD")
    p.script, d.script = [replying(200, "{}")], [replying(200, "{}")]
    prompt = [123456] * (1 << 20)
    assert proxy.fetch(COMPLETE, {"prompt": prompt}) == (200, b"{}")
    assert d.seen[0][1]["prompt"] == prompt


def test_a_body_past_the_limit_is_refused_unread(proxy):
    status, data = proxy.fetch(COMPLETE, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})
    assert (status, str(MAX_BODY_BYTES).encode() in data) == (413, True)


def test_silent_connections_cannot_use_up_the_listener(own_proxy, fleet, closing):
    proxy = own_proxy(prefix=FEW_DESCRIPTORS)
    _, d = fleet("PD", at=proxy)
    d.script = [waiting]
    patient = proxy.send(COMPLETE, ASK)
    assert eventually(lambda: d.seen)
    beginnings = (
        b"",
        b"POST /v1/comp",
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{",
    )
    for beginning in beginnings * 10:
        for _ in range(10):
            closing.enter_context(socket.create_connection(("127.0.0.1", proxy.port))).sendall(beginning)
        assert proxy.fetch(COMPLETE, ASK)[0] == 200
    assert proxy.metrics()["dropped_connections:crowded"] >= 260
    d.gate.set()
    assert finish(patient)[0] == 200


def test_requests_past_the_limit_are_refused_at_once(own_proxy, fleet):
    proxy = own_proxy(prefix=FEW_DESCRIPTORS)
    _, d = fleet("PD", at=proxy)
    d.script = [waiting] * 30
    clients = [proxy.send(COMPLETE, ASK) for _ in range(30)]
    assert eventually(lambda: len(d.seen) == 30)
    status, data = proxy.fetch(COMPLETE, ASK)
    assert (status, b"30 requests are in progress" in data, proxy.answers("/health")) == (503, True, True)
    d.gate.set()
    assert {finish(client)[0] for client in clients} == {200}


@pytest.mark.slow
def test_a_silent_connection_to_the_registration_port_is_closed(proxy):
    with socket.create_connection(("127.0.0.1", proxy.register_port), timeout=20) as silent:
        assert len(silent.makefile("rb").read()) < 64  # ZeroMQ's greeting, and then the end
