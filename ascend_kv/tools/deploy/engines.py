"""Builds each engine's environment variables, flags and connector config."""

from typing import Any

from ascend_kv.tools.deploy import ports
from ascend_kv.tools.deploy.placement import EngineGroup, Placement
from ascend_kv.tools.deploy.topology import Topology
from ascend_kv.tools.deploy.values import typed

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
    if sizes.pp > 1:
        found.append(["--pipeline-parallel-size", str(sizes.pp)])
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


def transfer_config(placement: Placement, group: EngineGroup, proxy: str) -> dict[str, Any]:
    """Builds `--kv-transfer-config` without `http_port`, which differs by engine.

    The extra config comes last, so that a script can append the port to it.
    """
    topology = placement.topology
    role = "kv_producer" if group.side == "prefill" else "kv_consumer"
    extra = typed(topology.connector) | {"proxy_ip": proxy, "proxy_port": topology.proxy.register_port}
    if not topology.uses_pipe:
        extra["port_range"] = ports.describe(ports.for_kv(topology))
        return {"kv_connector": "AscendKVConnector", "kv_role": role, "kv_connector_extra_config": extra}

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
        "kv_connector_extra_config": extra,
    }
