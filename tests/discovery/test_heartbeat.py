from contextlib import contextmanager

import msgpack
import pytest
import zmq

from ascend_kv import AscendPipe
from tests.pipe.pipes import make_config
from tests.support import free_port

EXPIRY_MS = 4000


@contextmanager
def proxy_at(port):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.rcvtimeo = EXPIRY_MS
        router.bind(f"tcp://127.0.0.1:{port}")
        yield router


def open_pipe(role, kv_port, port_offset=0, **proxy):
    config = make_config(role, kv_port, **{"proxy_ip": "127.0.0.1", "http_port": "8100"} | proxy)
    return AscendPipe(0, 0, config, hostname="localhost", port_offset=port_offset)


@pytest.mark.parametrize(("role", "letter"), [("kv_producer", "P"), ("kv_consumer", "D")])
def test_it_beats_through_a_proxy_restart_until_closed(role, letter):
    proxy_port, kv_port = free_port(), free_port()
    expected = {"type": letter, "http_address": "localhost:8100", "zmq_address": f"localhost:{kv_port}"}
    with open_pipe(role, kv_port, proxy_port=str(proxy_port)):
        for _ in range(2):
            with proxy_at(proxy_port) as proxy:
                for _ in range(2):
                    identity, frame = proxy.recv_multipart()
                    assert identity.decode() == expected["zmq_address"]
                    assert msgpack.unpackb(frame).items() >= expected.items()
    with proxy_at(proxy_port) as proxy:
        assert not proxy.poll(1500)


def test_it_says_goodbye():
    port = free_port()
    with proxy_at(port) as proxy:
        with open_pipe("kv_consumer", 41000, proxy_port=port):
            assert "leaving" not in msgpack.unpackb(proxy.recv_multipart()[1])
        while "leaving" not in (beat := msgpack.unpackb(proxy.recv_multipart()[1])):
            pass
        assert (beat["type"], beat["leaving"]) == ("D", True)


def test_other_ranks_and_blank_settings_stay_silent():
    port = free_port()
    with (
        proxy_at(port) as proxy,
        open_pipe("kv_consumer", 41000, port_offset=1, proxy_port=port),
        open_pipe("kv_consumer", 41000, proxy_port=port, proxy_ip=" "),
        open_pipe("kv_consumer", 41000, proxy_port=""),
    ):
        assert not proxy.poll(1500)
