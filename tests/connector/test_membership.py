from types import SimpleNamespace

import msgpack
import pytest

from ascend_kv.base import config
from ascend_kv.base.net import Address
from ascend_kv.connector import membership
from ascend_kv.errors import ConfigError
from ascend_kv.vllm_support.connector_config import ConnectorSettings
from tests.discovery.test_heartbeat import proxy_at
from tests.support import free_port


def join(port, book=None, consumer=True, index=0, local=0, balancing="internal"):
    settings = {"proxy_ip": "127.0.0.1", "proxy_port": str(port), "http_port": "8100"}
    vllm_config = SimpleNamespace(
        kv_transfer_config=SimpleNamespace(is_kv_consumer=consumer),
        additional_config={"recompute_scheduler_enable": True},
        parallel_config=SimpleNamespace(
            data_parallel_index=index,
            data_parallel_rank_local=local,
            data_parallel_external_lb=balancing == "external",
            data_parallel_hybrid_lb=balancing == "hybrid",
        ),
    )
    return membership.join(config.parse(ConnectorSettings, settings), vllm_config, book, prefills=False)


def test_kv_both_registers_in_both_roles():
    port = free_port()
    with proxy_at(port) as proxy:
        heartbeat = join(port, Address("127.0.0.1", 41000))
        p, d = (msgpack.unpackb(proxy.recv_multipart()[1]) for _ in range(2))
        heartbeat.close()
    assert (p["type"], p["zmq_address"], p["has_book"]) == ("P", "127.0.0.1:41000", True)
    assert (d["type"], d["http_address"], d["recomputes"], d["prefills"]) == (
        "D",
        "127.0.0.1:8100",
        True,
        False,
    )


@pytest.mark.parametrize(
    ("balancing", "registering"), [("internal", [0]), ("hybrid", [0, 2]), ("external", [0, 1, 2, 3])]
)
def test_one_rank_registers_for_each_api_server(balancing, registering):
    port = free_port()
    with proxy_at(port):
        joined = [join(port, index=index, local=index % 2, balancing=balancing) for index in range(4)]
        for heartbeat in filter(None, joined):
            heartbeat.close()
    assert [index for index, heartbeat in enumerate(joined) if heartbeat] == registering


def test_http_port_is_required():
    with pytest.raises(ConfigError, match="http_port must be set"):
        config.parse(ConnectorSettings, {"proxy_ip": "127.0.0.1", "proxy_port": 30001})
