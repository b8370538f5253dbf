"""What `install` supplies, and what it leaves alone."""

import ctypes
import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from types import ModuleType

import pytest
import torch

from ascend_kv import emulator

from .peers import OK, BlockPeer, Caller, ip_of

NAMES = ("llm_datadist", "torch_npu", "torchair")


def check_install():
    assert not any(name in sys.modules for name in NAMES)
    assert not hasattr(torch, "npu")
    with pytest.raises(ValueError, match=r"'8\.5', '9\.0', '9\.1'"):
        emulator.install("8.0")
    emulator.install("9.0")
    first = [sys.modules[name] for name in NAMES]
    emulator.install("9.0")
    emulator.install()
    assert [importlib.import_module(name) for name in NAMES] == first
    assert [importlib.util.find_spec(name).name for name in NAMES] == list(NAMES)
    with pytest.raises(ValueError, match=r"emulates CANN 9\.0"):
        emulator.install("9.1")


def check_real_modules_are_kept(directory):
    (directory / "llm_datadist.py").write_text("REAL = True")
    (directory / "torch_npu.py").write_text("raise ImportError('no CANN libraries')")
    sys.path.insert(0, str(directory))
    emulator.install()
    import llm_datadist
    import torch_npu
    import torchair

    assert llm_datadist.REAL
    assert torch_npu.npu is torch.npu
    foreign = (ctypes.c_int16 * 4)(1, 2, 3, 4)
    (tensor,) = torchair.llm_datadist.create_npu_tensors((2, 2), torch.int16, [ctypes.addressof(foreign)])
    tensor += 1
    assert list(foreign) == [2, 3, 4, 5]


def test_install(spawn):
    spawn(check_install)


def test_real_modules_are_kept(spawn, tmp_path):
    spawn(check_real_modules_are_kept, tmp_path)


def peer_beside_another_torch_npu():
    theirs = sys.modules["torch_npu"] = ModuleType("torch_npu")
    peer = BlockPeer(1)
    assert sys.modules["torch_npu"] is theirs
    assert not hasattr(torch.Tensor, "is_npu")
    return peer


def test_peers_read_live_memory_beside_another_torch_npu(spawn):
    owner, reader = spawn(peer_beside_another_torch_npu), spawn(BlockPeer, 2)
    owner.register()
    reader.register()
    assert reader.link(1) == OK
    owner.write(3, 99)
    reader.pull(1, [3], [0])
    assert reader.values()[0] == 99


def check_release_features(cann, hixl, int_enums):
    emulator.install(cann)
    import llm_datadist as lib

    assert [issubclass(kind, IntEnum) for kind in (lib.LLMStatusCode, lib.LLMRole, lib.Placement)] == [
        int_enums
    ] * 3
    assert bool(lib.LLMStatusCode.LLM_SUCCESS) is not int_enums
    assert hasattr(lib.LLMConfig, "transfer_backend") is hixl
    config = lib.LLMConfig()
    config.device_id, config.local_comm_res, config.enable_cache_manager = 3, "", True
    assert config.generate_options() == {
        "ge.exec.deviceId": "3",
        "ge.session_device_id": "3",
        "llm.LocalCommRes": "",
        "llm.EnableCacheManager": "1",
        "llm.MemoryUtilization": "0.95",
    }
    with pytest.raises(emulator.ViolationError, match="silently"):
        config.global_resource_config = "{}"
    if not int_enums:
        newest = {"llm.TransferBackend": "hixl", "llm.LocalCommRes": '{"version": "1.3"}'}
        with pytest.raises(emulator.ViolationError, match=f"CANN {cann}"):
            lib.LLMDataDist(lib.LLMRole.MIX, 1).init({"llm.listenIpInfo": f"{ip_of(1)}:1", **newest})


@pytest.mark.parametrize("case", [("8.5", False, False), ("9.0", True, False), ("9.1", True, True)])
def test_release_features(spawn, case):
    spawn(check_release_features, *case)


def check_lifecycle():
    emulator.install()
    import llm_datadist as lib

    first, second = (lib.LLMDataDist(lib.LLMRole.PROMPT, cluster) for cluster in (1, 2))
    listen = {"llm.LocalCommRes": ""}
    for options, error, text in [
        ({}, KeyError, "deviceId"),
        ({"ge.exec.deviceId": 0}, TypeError, "must be str"),
        ({"ge.exec.deviceId": "0"}, lib.LLMException, "listenIpInfo"),
        ({**listen, "ge.exec.deviceId": "99"}, lib.LLMException, "not visible"),
        ({**listen, "llm.listenIpInfo": "[::1]:80"}, lib.LLMException, "IPv4"),
        ({**listen, "llm.SyncKvCacheWaitTime": "0"}, lib.LLMException, "from 1"),
        ({**listen, "llm.TransferBackend": "hixl"}, lib.LLMException, "listenIpInfo"),
        ({**listen, "llm.ListenIpInfo": ""}, emulator.ViolationError, "ignore"),
        ({"llm.EnableCacheManager": "1"}, emulator.NotEmulatedError, "request mode"),
    ]:
        with pytest.raises(error, match=text):
            first.init(options)
    with pytest.raises(RuntimeError, match="not initialised") as caught:
        first.link_clusters([])
    assert not isinstance(caught.value, lib.LLMException)
    first.init(listen)
    first.init(listen)
    with pytest.raises(lib.LLMException, match="one instance"):
        second.init(listen)
    with pytest.raises(lib.LLMException, match="PARAM_INVALID"):
        first.kv_cache_manager  # noqa: B018
    with pytest.raises(emulator.NotEmulatedError) as omitted:
        first.link("name", {1: 0, 2: 1}, "{}")
    assert not isinstance(omitted.value, RuntimeError)
    first.finalize()
    second.init(listen)
    assert lib.LLMDataDist.llm_engine_instance is second


def test_lifecycle(spawn):
    spawn(check_lifecycle)


def check_devices_and_streams():
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "4,5,7"
    emulator.install()
    npu, tensor = torch.npu, torch.arange(3).npu()
    assert (npu.is_available(), npu.device_count(), tensor.is_npu) == (True, 3, True)
    assert torch.equal(tensor.pin_memory(), tensor)
    with pytest.raises(RuntimeError, match="3 are visible"):
        npu.set_device(3)
    npu.set_device(2)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(npu.current_device).result() == 0
        thread.submit(npu.set_device, tensor.device)
        assert thread.submit(npu.current_device).result() == 2
        default, side = npu.current_stream(), npu.Stream()
        with npu.stream(side):
            assert (npu.current_stream(), thread.submit(npu.current_stream).result()) == (side, default)
    assert npu.current_stream() is default


def test_devices_and_streams(spawn):
    spawn(check_devices_and_streams)


def check_tensor_operations():
    emulator.install()
    from torch_npu import scatter_update_
    from torchair.llm_datadist import create_npu_tensors

    data, starts = torch.zeros(2, 3), torch.tensor([0, 1])
    assert scatter_update_(data, starts, torch.ones(2, 2), -1).tolist() == [[1, 1, 0], [0, 1, 1]]
    with pytest.raises(emulator.ViolationError, match="overruns"):
        scatter_update_(data, starts, torch.ones(2, 3), -1)
    for refused in (
        data.long(),
        data.bool(),
        data.byte(),
        torch.zeros(2),
        torch.zeros(2, 0),
        torch.zeros([2] * 9),
    ):
        with pytest.raises(RuntimeError, match="scatter_update_ needs"):
            scatter_update_(refused, starts * 0, refused, -1)
    with pytest.raises(ValueError, match="float8"):
        create_npu_tensors([1], torch.float8_e4m3fn, [data.data_ptr()])
    with pytest.raises(TypeError, match="addresses"):
        create_npu_tensors([1], torch.int8, data.data_ptr())
    with pytest.raises(emulator.ViolationError, match="not allocated"):
        create_npu_tensors([1], torch.int8, [4096])


def test_tensor_operations(spawn):
    spawn(check_tensor_operations)


def generate(install_first):
    if install_first:
        emulator.install()
    from transformers import LlamaConfig, LlamaForCausalLM

    emulator.install()
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    prompts = torch.tensor([[0, 5, 6], [7, 8, 9]])
    model = LlamaForCausalLM(config)
    return model.generate(prompts, attention_mask=prompts != 0, max_new_tokens=4, min_new_tokens=4).tolist()


@pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")
@pytest.mark.slow
def test_transformers_generates_the_same_whether_imported_before_or_after(spawn):
    children = [spawn(Caller) for _ in range(2)]
    for child, install_first in zip(children, (True, False), strict=True):
        child.begin("run", generate, install_first)
    after, before = (child.finish() for child in children)
    assert after == before
    assert len(after[0]) == 7
