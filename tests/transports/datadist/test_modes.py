"""Which mode a host takes, and that the quickest moves whole blocks with no operator."""

import logging
from pathlib import Path

import pytest
import torch

from ascend_kv import AscendPipe, Node, emulator
from ascend_kv.base import versions
from ascend_kv.errors import ConfigError
from ascend_kv.memory import npu
from ascend_kv.transports.datadist import devices
from ascend_kv.transports.datadist.shared import SharedDatadist
from tests.rigs import NodeHost, emulated, pulls_exactly
from tests.support import Hosted

A5 = "Ascend950PR_9579"


class Host(Hosted):
    def __init__(self, folder, cann="9.1", driver=None, chip=None, conf=None):
        emulator.install(cann)
        versions.DRIVER_RECORD, devices.HCCN_CONF = Path(folder, "version.info"), Path(folder, "hccn.conf")
        emulator.configure(chip=chip, has_driver_25_5=not driver or driver >= "25.5")
        if driver:
            versions.DRIVER_RECORD.write_text(f"Version={driver}\nascendhal_version=7.35.23\n")
        if conf:
            devices.HCCN_CONF.write_bytes(conf)
            emulator.configure(hccn_conf=str(devices.HCCN_CONF))
        self.logged = []
        logging.getLogger("ascend_kv").addHandler(handler := logging.Handler(logging.WARNING))
        handler.emit = lambda record: self.logged.append(record.getMessage())

    def open(self, **settings):
        """Returns the mode, and the options that the library got."""
        with Node(transport="datadist", staging_bytes=1 << 20, **settings):
            shared = SharedDatadist._shared
            return str(shared.mode), shared.instance._config.generate_options()

    def warnings(self):
        return self.logged

    def open_pool(self):
        ips = dict.fromkeys(("prefill_device_ips", "decode_device_ips"), "198.51.100.1")
        AscendPipe(0, 0, {"kv_role": "kv_consumer", **ips})


@pytest.mark.parametrize(
    ("host", "auto", "unset"),
    [
        ({"driver": "25.5.1"}, "hixl (resource 1.3)", "listen"),
        ({}, "hixl (resource 1.3)", "listen"),
        ({"driver": "25.2.0"}, "listen", "listen"),
        ({"cann": "9.0"}, "listen", "listen"),
        ({"cann": "8.5"}, "listen", "listen"),
        ({"chip": A5}, "hixl (resource 1.3)", "hixl (resource 1.3)"),
    ],
)
def test_auto_takes_the_quickest_and_unset_says_once_what_that_would_gain(spawn, tmp_path, host, auto, unset):
    child = spawn(Host, tmp_path, **host)
    assert [child.open(datadist_mode=mode)[0] for mode in (" Auto", None, None)] == [auto, unset, unset]
    assert ["Set it to auto" in message for message in child.warnings()] == [True] * (auto != unset)


def test_an_operator_can_tune_the_link_and_decline_the_1_3_resource(spawn, tmp_path):
    child, file = spawn(Host, tmp_path), tmp_path / "resource.json"
    file.write_text('{"version": "1.3",\r\n"net_instance_id": "pod1"}', encoding="utf-8-sig")
    _, options = child.open(
        datadist_mode="auto", local_comm_res=file, rdma_traffic_class="136", rdma_service_level=0
    )
    assert (options["llm.RdmaTrafficClass"], options["llm.RdmaServiceLevel"]) == ("136", "0")
    assert "pod1" in options["llm.LocalCommRes"]
    with pytest.raises(ConfigError, match=r"version 1\.3, which needs"):
        child.open(local_comm_res=file)
    file.write_text("{}")
    assert child.open(datadist_mode="hixl", local_comm_res=file)[0] == "hixl"
    file.write_text('{"version": 1.3}')
    with pytest.raises(
        ConfigError, match="for local_comm_res: expected a JSON object with a version in quotes"
    ):
        child.open(local_comm_res=file)
    assert spawn(Host, tmp_path, driver="24.1.0").open(datadist_mode="hixl")[0] == "hixl"


def test_a5_has_neither_listen_mode_nor_the_pool(spawn, tmp_path):
    child = spawn(Host, tmp_path, chip=A5)
    with pytest.raises(ConfigError, match="A5 has only hixl"):
        child.open(datadist_mode="listen")
    with pytest.raises(ConfigError, match="A5 has no LLMDataDist pool"):
        child.open_pool()


@pytest.mark.parametrize(
    ("conf", "cause"),
    [
        (b"address_0=198.51.100.1\r\n", "hccn.conf:1 has a carriage return"),
        (b"address_0 = 198.51.100.1\n", "no line that starts with exactly address_0="),
        (b"IPv6address_0=2001:db8::1\n", "no line that starts with exactly address_0="),
    ],
)
def test_an_hccn_conf_that_the_library_cannot_read_is_named(spawn, tmp_path, conf, cause):
    with pytest.raises(ConfigError, match=cause):
        spawn(Host, tmp_path, conf=conf).open()


def test_unlike_modes_say_what_to_set(spawn):
    newest = spawn(NodeHost, emulated(mode="auto"))
    for other, remedy in (
        (emulated("9.0", "auto"), "Set it alike"),
        (emulated("9.0", "hixl"), r"1\.3 .* listen"),
    ):
        with pytest.raises(ConfigError, match=remedy):
            pulls_exactly(newest, spawn(NodeHost, other, device=1))


@pytest.mark.parametrize("host", ["127.0.0.1", pytest.param("127.0.0.2", marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", ["qwen2.5-7b", "qwen3-235b", "deepseek-v3"])
def test_with_auto_whole_blocks_go_direct_with_no_operator(spawn, model, host):
    rig = emulated(mode="auto").with_settings(staging_bytes=None)
    pair = spawn(NodeHost, rig, model, 4, host=host), spawn(NodeHost, rig, model, 4, 1)
    for each in pair:
        each.emulator("reset")
    assert pulls_exactly(*pair, [3, 1], [0, 2])
    assert [(c.launches, c.uploads) for c in (each.emulator("counters") for each in pair)] == [(0, 0)] * 2


class _Huge(NodeHost):
    """A cache of 52 GiB, of which only the first blocks are ever touched."""

    def _allocate(self, size):
        whole = torch.empty(size + npu.HCCS_ALIGNMENT, dtype=torch.int8)
        self.buffers.append(whole[-whole.data_ptr() % npu.HCCS_ALIGNMENT :][: 4 * size // self.blocks])
        return self.buffers[-1].as_strided((size,), (1,))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_so_they_do_from_a_cache_of_52_gib(spawn):
    rig = emulated(mode="auto", route="direct")
    owner, reader = spawn(_Huge, rig, "qwen2.5-7b", 7608), spawn(NodeHost, rig, "qwen2.5-7b", 4, 1)
    reader.pull(owner.offer([3, 1, 2, 0]), [3, 1, 2, 0])
    assert reader.snapshot() == owner.snapshot()
    assert (owner.emulator("counters").regions, reader.emulator("counters").launches) == (57, 0)
