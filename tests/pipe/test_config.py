from types import SimpleNamespace

import pytest

from ascend_kv import AscendPipe, SimplePipe
from ascend_kv.base.net import Address
from ascend_kv.errors import ConfigError
from ascend_kv.pipe.config import read
from tests.pipe.pipes import filled, make_config, value_of
from tests.support import free_port

IPS = {"prefill_device_ips": ["198.51.100.10"], "decode_device_ips": ["198.51.100.20"]}


def test_a_config_is_read_as_people_type_it(caplog, monkeypatch):
    monkeypatch.setenv("LLMDATADIST_SYNC_CACHE_WAIT_TIME", " 7000")
    pipe, settings = read(
        make_config(
            " KV_Producer",
            "41000 ",
            size="2e9",
            prompt_device_ips=" 198.51.100.10, 198.51.100.11,",
            decode_device_ips=[" 198.51.100.20 "],
            llmdatadist_comm_port="26001",
            transport=" AUTO ",
            proxy_ip="",
            proxy_port="30001",
            http_port=8100.0,
        )
    )
    assert (pipe.listens, pipe.uses_pool, pipe.proxies) == (True, True, [])
    assert (pipe.kv_port, pipe.kv_buffer_size, pipe.http_port, settings.timeout_s) == (
        41000,
        2 * 10**9,
        8100,
        7,
    )
    assert pipe.producer_address(rank=3) == Address("198.51.100.11", 26001)
    assert pipe.consumer_address(rank=3) == Address("198.51.100.20", 26001)
    assert not caplog.records


def test_a_misspelt_key_gets_the_nearest_right_one(caplog):
    read(make_config("kv_consumer", 41000, trasnport="tcp", Proxy_Ip="x"))
    assert "'trasnport'; did you mean 'transport'?" in caplog.text
    assert "'Proxy_Ip'; did you mean 'proxy_ip'?" in caplog.text


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"transport": "rdma"}, "'rdma' for transport"),
        ({"kv_port": "41k"}, "'41k' for kv_port"),
        ({"kv_role": "decoder"}, "'decoder' for kv_role"),
        ({"proxy_port": True}, "True for proxy_port"),
        ({"timeout_s": "-1"}, "'-1' for timeout_s"),
        ({"kv_buffer_size": "lots"}, "'lots' for kv_buffer_size"),
        (IPS | {"decode_device_ips": "198.51.100.300"}, "'198.51.100.300' for decode_device_ips"),
        (IPS | {"prompt_device_ips": "198.51.100.11"}, "values differ"),
        ({"prefill_device_ips": "198.51.100.10"}, "needs both"),
        ({"proxy_ip": "127.0.0.1", "proxy_port": 30001}, "http_port must be set"),
        (IPS, "install the CANN toolkit"),
        ({"transport": "datadist"}, "install the CANN toolkit"),
    ],
)
def test_a_bad_value_is_named_with_its_key(extra, cause):
    with pytest.raises(ConfigError, match=cause):
        AscendPipe(0, 0, make_config("kv_producer", 41000, **extra))


def test_each_rank_has_its_own_port_and_a_named_transport_outranks_device_ips():
    port = free_port() - 1
    producer, consumer = (
        make_config(role, port, transport="TCP", **IPS) for role in ("kv_producer", "kv_consumer")
    )
    with SimplePipe(1, 1, producer, port_offset=1) as sender, SimplePipe(1, 1, consumer, "", 1) as receiver:
        sender.send_tensor(filled(3))
        assert value_of(receiver.recv_tensor()) == 3
        with pytest.raises(ConfigError, match=f":{port + 1}: Address already in use"):
            SimplePipe(1, 1, producer, port_offset=1)


def test_kv_both_without_a_rank_reads_its_own_tensors():
    with AscendPipe(0, 0, SimpleNamespace(kv_role="kv_both", kv_port=free_port())) as pipe:
        pipe.send_tensor(filled(3))
        assert value_of(pipe.recv_tensor()) == 3


def test_a_config_may_be_a_dict_and_a_key_a_string(caplog):
    config = {
        "kv_connector": "AscendPipeConnector",
        "kv_role": "kv_both",
        "kv_port": free_port(),
        "expiry": 1,
    }
    with AscendPipe(0, 0, config | {"kv_connector_extra_config": {"transport": "tcp"}}) as pipe:
        keys = "a", "", "request 7 of model 0", "\udc80"
        for value, key in enumerate(keys):
            pipe.send_tensor(filled(value), key)
        pipe.send_tensor(filled(7), None, SimpleNamespace(req_id=7))
        assert value_of(pipe.recv_tensor(None, keys[0])[1]) == 0
        assert [value_of(pipe.recv_tensor(key)) for key in keys[:0:-1]] == [3, 2, 1]
        pipe.send_tensor(filled(5), key="b")
        assert value_of(pipe.recv_tensor(key="b")) == 5
        with pytest.raises(ConfigError, match="must be a string"):
            pipe.send_tensor(None, 3)
        with pytest.raises(ConfigError, match="at most 1024 characters"):
            pipe.send_tensor(None, "k" * 1025)
        assert value_of(pipe.recv_tensor(None, SimpleNamespace(req_id=7))[1]) == 7
    assert caplog.messages == ["ignoring the unknown config key 'expiry'; did you mean 'expiry_s'?"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "kv_role is required"),
        ({"kv_role": "kv_producer", "kv_ip": "127.0.0.1:15000"}, "the port goes in kv_port"),
        ('{"kv_role": "kv_both"}', "must be a dict or a KVTransferConfig"),
        (
            {"kv_role": "kv_both", "threads": 1, "kv_connector_extra_config": {"threads": 2}},
            "threads has one value",
        ),
    ],
)
def test_a_bad_dict_is_explained(config, cause):
    with pytest.raises(ConfigError, match=cause):
        AscendPipe(0, 0, config)
