"""Builds each engine's environment variables, flags and connector config."""

from typing import Any

from ascend_kv.tools.deploy import ports
from ascend_kv.tools.deploy.placement import EngineGroup, Placement
from ascend_kv.tools.deploy.topology import OtherConnector, Topology
from ascend_kv.tools.deploy.values import typed
from ascend_kv.vllm_support.multi_connector import POOL_NAMES

_ON_NPUS = {
    "OMP_PROC_BIND": "false",
    "OMP_NUM_THREADS": "10",
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
    "TASK_QUEUE_ENABLE": "1",
}
_ON_CPUS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or all the engines of a host would bind the same cores
}


def network_variables(topology: Topology, address: str, interface: str) -> dict[str, str]:
    variables = {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": interface}
    if topology.on_npus:
        variables |= {"HCCL_IF_IP": address, "HCCL_SOCKET_IFNAME": interface, "TP_SOCKET_IFNAME": interface}
    return variables


def variables(topology: Topology, side: str) -> dict[str, str]:
    defaults = _ON_NPUS if topology.on_npus else _ON_CPUS
    engine = {"VLLM_USE_V1": "0"} if topology.uses_pipe else {}
    return defaults | engine | topology.env | topology.sides[side].env


def prepended_paths(topology: Topology, side: str) -> dict[str, str]:
    """Returns what goes in front of each search path. A side's folders come before the shared ones."""
    own, shared = topology.sides[side].prepend_path, topology.prepend_path
    return {name: ":".join([*own.get(name, ()), *shared.get(name, ())]) for name in shared | own}


def flags(topology: Topology, side: str) -> list[list[str]]:
    """Lists the flags that all of a side's engines share, each with its values."""
    sizes = topology.sides[side]
    found = [["--tensor-parallel-size", str(sizes.tp)]]
    for kind, size in ("pipeline", sizes.pp), ("prefill-context", sizes.pcp), ("decode-context", sizes.dcp):
        if size > 1:
            found.append([f"--{kind}-parallel-size", str(size)])
    for name, value in (topology.args | sizes.args).items():
        if isinstance(value, bool):
            found.append([f"--{name}" if value else _negated(name)])
        elif value[0].startswith("-"):
            found.append([f"--{name}={value[0]}"])
        else:
            found.append([f"--{name}", *value])
    return found


def _negated(flag: str) -> str:
    return f"--{flag.removeprefix('no-')}" if flag.startswith("no-") else f"--no-{flag}"


def transfer_config(placement: Placement, group: EngineGroup, proxy: str, port: int) -> dict[str, Any]:
    """Builds `--kv-transfer-config` for the engine whose HTTP port is `port`."""
    topology = placement.topology
    role = "kv_producer" if group.side == "prefill" else "kv_consumer"
    extra = typed(topology.connector) | {"proxy_ip": proxy, "proxy_port": topology.proxy.register_port}
    if topology.uses_pipe:
        return _pipe_config(placement, group, role, extra, port)
    extra |= {"port_range": ports.describe(ports.for_kv(topology)), "http_port": port}
    name = "AscendKVConnector"
    if others := [*topology.other_connectors, *topology.sides[group.side].other_connectors]:
        ours = {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}
        name, extra = "MultiConnector", {"connectors": [ours, *(_entry(each, role, port) for each in others)]}
    whole = {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}
    policy = topology.failure_policy_of(group.side)
    return whole | ({"kv_load_failure_policy": policy} if policy else {})


def _entry(connector: OtherConnector, role: str, port: int) -> dict[str, Any]:
    entry: dict[str, Any] = {"kv_connector": connector.kv_connector, "kv_role": role}
    entry |= connector.model_dump(exclude_none=True)
    if connector.kv_connector in POOL_NAMES:
        # It only names a socket file, which no two engines of a host may share.
        entry["kv_connector_extra_config"]["lookup_rpc_port"] = port
    return entry


def _pipe_config(
    placement: Placement, group: EngineGroup, role: str, extra: dict[str, Any], port: int
) -> dict[str, Any]:
    topology = placement.topology
    # A request's id names its producer, so the device IPs of any instance of the other side will do.
    for side in topology.sides:
        named = group if side == group.side else next(each for each in placement.groups if each.side == side)
        extra[f"{side}_device_ips"] = placement.device_ips(named)
    extra["llmdatadist_comm_port"] = ports.for_kv(topology).start
    pool = {"kv_buffer_size": extra.pop("kv_buffer_size")} if "kv_buffer_size" in extra else {}
    return {
        "kv_connector": "AscendPipeConnector",
        "kv_role": role,
        "kv_buffer_device": "npu",
        "kv_port": group.ports.pipe.start,
        **pool,
        "kv_connector_extra_config": extra | {"http_port": port},
    }
