"""The proxy's own stalls, and clients that are slow or heavy."""

import asyncio
import json
import os
import signal
import socket
import time
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web

from ascend_kv.proxy import listener
from ascend_kv.proxy.events import EventSplitter
from tests.support import eventually, frozen

from .engines import DONE, event, replying, waiting
from .proxies import COMPLETE, finish
from .test_faults import ASK


def peak_bytes(proxy):
    return int(Path(f"/proc/{proxy.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10


@pytest.mark.parametrize("seconds", [4, pytest.param(12, marks=pytest.mark.slow)])
def test_a_frozen_proxy_blames_no_engine(own_proxy, fleet, seconds):
    proxy = own_proxy("--timeout", "10")
    fleet("PPDD", at=proxy)
    connections = [socket.create_connection(("127.0.0.1", proxy.port), timeout=60) for _ in range(400)]
    request = b'POST %s HTTP/1.1\r\nHost: a\r\nContent-Length: 15\r\n\r\n{"prompt": "a"}' % COMPLETE.encode()
    with frozen(proxy.process):
        for connection in connections:
            connection.sendall(request)
    while not proxy.metrics()["active_requests"] + proxy.metrics()["requests:200"]:
        pass
    with frozen(proxy.process):
        time.sleep(seconds)
    assert Counter(connection.recv(12)[-3:] for connection in connections) == {b"200": 400}
    assert (set(proxy.states().values()), "is unreachable: " in proxy.log.read_text()) == ({"serving"}, False)
    assert not any(count for name, count in proxy.metrics().items() if name.startswith("failed_attempts:"))
    for connection in connections:
        connection.close()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b'{%s"a":0}' % b"".join(b'"%d":0,' % n for n in range(2_000_000)), b"limit is 1024 keys"),
        (lambda: b'{"prompt":[%s""]}' % (b'"",' * 8_000_000), b"a list holds 1 to 65536"),
    ],
    ids=["keys", "prompts"],
)
def test_a_body_of_countless_parts_is_refused_before_they_are_built(own_proxy, make, message):
    proxy, body = own_proxy(), make()
    before = peak_bytes(proxy)
    status, data = proxy.fetch(COMPLETE, body)
    assert (status, message in data) == (400, True)
    assert peak_bytes(proxy) - before < 3 * len(body)


def test_a_body_is_held_once_however_often_it_is_sent(own_proxy, fleet):
    proxy = own_proxy()
    p, d = fleet("PD", at=proxy)
    d.default, size = waiting, 24 << 20
    before = peak_bytes(proxy)
    client = proxy.send(COMPLETE, {"prompt": list("abcd"), "user": "u" * size})
    assert eventually(lambda: d.seen, timeout_s=60)
    assert proxy.metrics()["held_bytes"] == pytest.approx(size, abs=100)
    d.gate.set()
    assert (finish(client)[0], [len(body["user"]) for _, body in p.seen]) == (200, [size] * 4)
    assert peak_bytes(proxy) - before < 1.9 * size
    assert eventually(lambda: not proxy.metrics()["held_bytes"])


def test_a_long_event_is_searched_once():
    """A quadratic splitter would take minutes over these pieces."""
    whole, splitter = event({"text": "x" * (32 << 20)}), EventSplitter()
    data = whole + DONE
    found = [each for at in range(0, len(data), 256) for each in splitter.feed(data[at : at + 256])]
    assert found == [whole, DONE]


def test_a_slow_upload_and_a_slow_download_are_not_idle(monkeypatch):
    clock, size = [0.0], 32 << 20
    monkeypatch.setattr(listener, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    async def handle(request):
        async with server.receiving(request):
            return web.Response(body=bytes(size))

    async def pass_a_minute(until):
        while not until():
            await asyncio.sleep(0.001)
        clock[0] += 60
        server.sweep()

    async def run():
        nonlocal server
        server = listener.Listener(handle)
        async with await asyncio.get_running_loop().create_server(server, "127.0.0.1", 0) as listening:
            reader, writer = await asyncio.open_connection(*listening.sockets[0].getsockname())
            writer.write(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\n\r\n")
            for sent in 1, 2, 3:
                writer.write(b"x")
                await pass_a_minute(lambda sent=sent: server.held_bytes == sent)
            writer.write(b"x")
            await reader.readuntil(b"\r\n\r\n")
            for _ in range(4):
                await reader.readexactly(size // 4)
                await pass_a_minute(lambda: True)
            for _ in range(4):
                await pass_a_minute(lambda: True)
            assert await reader.read() == b""  # now it was idle
            writer.close()

    server = None
    asyncio.run(asyncio.wait_for(run(), 60))


def test_sigterm_waits_for_a_download_and_an_upload(own_proxy, fleet):
    proxy = own_proxy("--shutdown-timeout", "100")
    _, d = fleet("PD", at=proxy)
    large = json.dumps({"text": "x" * (32 << 20)})
    d.script = [replying(200, large)]
    download = proxy.send(COMPLETE, ASK).getresponse()
    upload = proxy.send(COMPLETE, b'{"prompt"', {"Content-Length": "15"})
    assert eventually(lambda: proxy.metrics()["held_bytes"])
    os.kill(proxy.process.pid, signal.SIGTERM)
    assert eventually(lambda: "stopping" in proxy.log.read_text())
    time.sleep(1.5)  # longer than it lingers for idle connections
    upload.send(b': "a"}')
    assert finish(upload)[0] == 200
    time.sleep(1.5)
    assert (len(download.read()), proxy.process.wait(30)) == (len(large), 0)
