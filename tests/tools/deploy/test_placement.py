"""Hosts, devices and ports."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy import ports
from ascend_kv.tools.deploy.placement import load

from .fleets import READY, edited

# Restated from vllm-ascend's guides, vllm-router's defaults and Linux's, so as not to trust ports.RESERVED.
_OTHERS_PORTS = {5557, 14579, 16666, 26000, 29000, 30000, *range(20000, 36000), *range(32768, 61000)}
_SIDES = st.fixed_dictionaries(
    {"instances": st.integers(1, 4), "dp": st.sampled_from([1, 2, 3, 8]), "tp": st.sampled_from([1, 2, 8])}
)


def _hosts(count):
    return [f"192.0.2.{number + 1}" for number in range(count)]


def _assignments(placement):
    return {group.name: (group.host.address, group.devices, group.ports) for group in placement.groups}


def test_deepseek_is_36_engines_on_64_devices():
    groups = load(READY / "deepseek-2p1d-a3.yaml").groups
    assert [(group.name, group.host.address, group.leader.address, group.ranks) for group in groups] == [
        ("prefill-0", "192.0.2.1", "192.0.2.1", range(2)),
        ("prefill-1", "192.0.2.2", "192.0.2.2", range(2)),
        ("decode-0-0", "192.0.2.3", "192.0.2.3", range(16)),
        ("decode-0-1", "192.0.2.4", "192.0.2.3", range(16, 32)),
    ]
    assert {group.devices for group in groups} == {tuple(range(16))}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    prefill=_SIDES,
    decode=_SIDES,
    hardware=st.sampled_from(["a2", "a3"]),
    first_port=st.integers(1024, 24000) | st.integers(60000, 65535),
)
def test_nothing_is_given_out_twice(tmp_path_factory, **fields):
    try:
        placement = load(edited("qwen-1p1d-a2", tmp_path_factory.getbasetemp(), hosts=_hosts(64), **fields))
    except ConfigError as refusal:
        assume("first_port" not in str(refusal) and "proxy" not in str(refusal))
        raise
    for host in {group.host.address for group in placement.groups}:
        groups = [group for group in placement.groups if group.host.address == host]
        devices = [device for group in groups for device in group.devices]
        taken = [8000, 8001, *ports.for_kv(placement.topology)]
        taken += [port for group in groups for run in group.ports for port in run]
        assert len(devices) == len(set(devices))
        assert len(taken) == len(set(taken) - _OTHERS_PORTS)
        assert max(taken) <= 65535
    for side in ("prefill", "decode"):
        sizes, groups = fields[side], [group for group in placement.groups if group.side == side]
        assert [rank for group in groups for rank in group.ranks] == [*range(sizes["dp"])] * sizes[
            "instances"
        ]
        assert all(len(group.devices) == len(group.ranks) * sizes["tp"] for group in groups)


def test_growing_a_side_on_its_own_hosts_moves_no_running_engine(tmp_path):
    def places(instances):
        prefill = {"instances": instances, "tp": 4, "hosts": _hosts(2)}
        decode = {"instances": 2, "tp": 4, "hosts": "192.0.2.3"}
        return _assignments(
            load(edited("qwen-1p1d-a2", tmp_path, hosts=_hosts(3), prefill=prefill, decode=decode))
        )

    assert places(1).items() < places(4).items()


def test_cpu_instances_spread_over_the_hosts(tmp_path):
    placement = load(edited("cpu-2p2d", tmp_path, hosts=["127.0.0.1", "127.0.0.2"]))
    assert [group.host.address for group in placement.groups] == ["127.0.0.1", "127.0.0.2"] * 2


def test_a_side_cannot_run_into_the_others_ports(tmp_path):
    with pytest.raises(ConfigError, match="prefill: it needs more than 100 ports on one host"):
        load(edited("cpu-2p2d", tmp_path, prefill={"instances": 101}))
