"""The rules between a topology's fields."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from ascend_kv.base import config
from ascend_kv.base.config import Config, Seconds
from ascend_kv.base.versions import series
from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy.section import unknown_field
from ascend_kv.tools.deploy.source import FieldError, Location
from ascend_kv.tools.deploy.topology import OLDEST_CONNECTOR_RELEASE, PIPE_RELEASE, Topology
from ascend_kv.tools.deploy.values import is_loopback
from ascend_kv.vllm_support.connector_config import ConnectorSettings
from ascend_kv.vllm_support.multi_connector import POOL_NAMES

_EQUAL_ON_BOTH_SIDES = "served-model-name", "dtype", "kv-cache-dtype"
_OUR_CONNECTOR_KEYS = {
    "host",
    "port",
    "port_range",
    "secret",
    "secret_file",
    "proxy_ip",
    "proxy_port",
    "http_port",
}
_FIRST_WITH_SHARING = 0, 30
_CONTEXT_FLAG = re.compile(r"(prefill|decode)-context(-parallel(-size)?)?")


class _PipeSettings(Config):
    """The `connector` keys that the V0 pipe takes on LLMDataDist's pool."""

    kv_buffer_size: Annotated[float, Field(ge=1)] | None = None
    expiry_s: Seconds | None = None
    timeout_s: Seconds | None = None


def check(topology: Topology) -> Iterator[FieldError]:
    for rule in (
        _check_release,
        _check_hosts,
        _check_proxies,
        _check_sides,
        _check_context_sizes,
        _check_pipe,
        _check_connector,
        _check_other_connectors,
        _check_pods,
    ):
        yield from rule(topology)


def _check_release(topology: Topology) -> Iterator[FieldError]:
    if not topology.on_npus and "vllm_ascend" in topology.model_fields_set:
        yield FieldError(("vllm_ascend",), "the hardware is cpu, which runs plain vLLM")
    elif not topology.uses_pipe and series(topology.release) < OLDEST_CONNECTOR_RELEASE:
        yield FieldError(("vllm_ascend",), f"choose 0.23.0 or later, or {PIPE_RELEASE} for the V0 pipe")


def _check_hosts(topology: Topology) -> Iterator[FieldError]:
    addresses = [host.address for host in topology.hosts]
    everywhere = [*addresses, *topology.proxy_hosts]
    for index, host in enumerate(topology.hosts):
        if host.address in addresses[:index]:
            yield FieldError(("hosts", index), f"{host.address} is listed twice")
        if is_loopback(host.address) and not all(map(is_loopback, everywhere)):
            yield FieldError(("hosts", index), f"the other hosts cannot reach {host.address}")
        if host.devices and not topology.on_npus:
            yield FieldError(("hosts", index, "devices"), "the hardware is cpu, which has no devices")
        wanted = len(topology.devices_of(host)) if topology.uses_pipe else 0
        if len(host.device_ips) != wanted:
            needed = f"the V0 pipe needs one for each of the {wanted} devices (hccn_tool -i N -ip -g)"
            yield FieldError(
                ("hosts", index, "device_ips"), needed if wanted else "only the V0 pipe takes them"
            )
    for address in filter(is_loopback, topology.proxy_hosts):
        if len(addresses) > 1 and not all(map(is_loopback, addresses)):
            at = "proxy", "hosts" if topology.proxy.hosts else "host"
            yield FieldError(at, f"the other hosts cannot reach {address}")
    if unnamed := [host.address for host in topology.hosts if not topology.interface_of(host)]:
        yield FieldError(("interface",), f"name the network interface that has {unnamed[0]}, such as eth0")


def _check_proxies(topology: Topology) -> Iterator[FieldError]:
    proxy = topology.proxy
    if proxy.host and proxy.hosts:
        yield FieldError(("proxy", "hosts"), "give host for all the replicas, or hosts, but not both")
    elif proxy.hosts and proxy.replicas not in (None, len(proxy.hosts)):
        message = f"list one for each of the {proxy.replicas} replicas; an address may be repeated"
        yield FieldError(("proxy", "hosts"), message)


def _check_sides(topology: Topology) -> Iterator[FieldError]:
    for name, side in topology.sides.items():
        for unknown in sorted(set(side.hosts) - {host.address for host in topology.hosts}):
            yield FieldError((name, "hosts"), f"{unknown} is not among the topology's hosts")
    if topology.decode.pp > 1:
        yield FieldError(("decode", "pp"), "only prefill can have pipeline stages")
    prefill, decode = (topology.args | side.args for side in topology.sides.values())
    for flag in _EQUAL_ON_BOTH_SIDES:
        if prefill.get(flag) != decode.get(flag):
            name = "decode" if flag in topology.decode.args else "prefill"
            yield FieldError(
                (name, "args", flag), "it must be equal on both sides; put it in the shared args"
            )


def _check_context_sizes(topology: Topology) -> Iterator[FieldError]:
    if topology.decode.pcp > 1:
        yield FieldError(("decode", "pcp"), "only prefill can have prefill context parallelism")
    for name, side in topology.sides.items():
        divisors = {size for size in range(1, side.tp + 1) if side.tp % size == 0}
        if side.dcp not in (allowed := {1, side.pcp, side.tp * side.pcp} if side.pcp > 1 else divisors):
            choices = ", ".join(map(str, sorted(allowed)))
            yield FieldError((name, "dcp"), f"with {side.shape}, vLLM allows only {choices}")
        # Files may repeat a size in their args, as the tutorials' commands do. Placement reads the field.
        for flag, words in (topology.args | side.args).items():
            size = f"{flag[0]}cp"
            if _CONTEXT_FLAG.fullmatch(flag) and words != [str(getattr(side, size))]:
                at = (name, "args", flag) if flag in side.args else ("args", flag)
                yield FieldError(at, f"give this size as {name}.{size}, and leave the flag out")


def _check_pipe(topology: Topology) -> Iterator[FieldError]:
    if not topology.uses_pipe:
        return
    for name, side in topology.sides.items():
        for size in ("dp", "pp", "pcp", "dcp"):
            if getattr(side, size) > 1:
                yield FieldError((name, size), "the V0 pipe has tensor parallelism only")
        if topology.failure_policy_of(name):
            at = (name,) if side.kv_load_failure_policy else ()
            yield FieldError((*at, "kv_load_failure_policy"), "the V0 pipe has no such policy")
    if topology.prefill.tp != topology.decode.tp:
        yield FieldError(("decode", "tp"), f"the V0 pipe needs prefill's size, {topology.prefill.tp}")


def _check_connector(topology: Topology) -> Iterator[FieldError]:
    settings: type[Config] = _PipeSettings if topology.uses_pipe else ConnectorSettings
    known = settings.model_fields.keys() - _OUR_CONNECTOR_KEYS
    for key, value in topology.connector.items():
        if key in _OUR_CONNECTOR_KEYS:
            yield FieldError(("connector", key), "deploy sets this up, so leave it out")
        elif key not in known:
            yield unknown_field(("connector", key), known)
        else:
            try:
                parsed = config.parse(settings, {key: value})
            except ConfigError as error:
                yield FieldError(("connector", key), str(error))
                continue
            is_too_old = topology.on_npus and series(topology.release) < _FIRST_WITH_SHARING
            if is_too_old and getattr(parsed, "share_prefixes", False):
                message = f"it needs vllm-ascend 0.30 or later; the field vllm_ascend is {topology.release}"
                yield FieldError(("connector", key), message)


def _check_other_connectors(topology: Topology) -> Iterator[FieldError]:
    shared = {connector.kv_connector for connector in topology.other_connectors}
    for at, connector in topology.located_connectors():
        name = connector.kv_connector
        if topology.uses_pipe:
            yield FieldError(at, "the V0 pipe runs beside no other connector")
        elif name in ("AscendKVConnector", "MultiConnector"):
            yield FieldError((*at, "kv_connector"), f"deploy sets up {name}, so list only the others")
        elif name in shared and at[0] in topology.sides:
            yield FieldError(at, f"{name} is among the shared other_connectors too, so it would run twice")
        elif name in POOL_NAMES and not topology.on_npus:
            yield FieldError((*at, "kv_connector"), f"the hardware is cpu, and {name} needs vllm-ascend")
        elif name in POOL_NAMES and "lookup_rpc_port" in connector.kv_connector_extra_config:
            message = "deploy gives each engine its own, so leave it out"
            yield FieldError((*at, "kv_connector_extra_config", "lookup_rpc_port"), message)


def _check_pods(topology: Topology) -> Iterator[FieldError]:
    kubernetes = topology.kubernetes
    for name, pod in kubernetes.pods.items():
        sides = [side for each, side in topology.sides.items() if name in (each, "engines")]
        exported = {variable for side in sides for variable in topology.env | side.env}
        for variable in pod.secret_env:
            at: Location = "kubernetes", name, "secret_env", variable
            if variable in exported:
                yield FieldError(at, "env has it too, and would override it")
            elif variable == "ASCEND_KV_SECRET" and topology.secret:
                yield FieldError(at, "deploy makes the fleet's secret; to give your own, set `secret: false`")
        for kind, amounts in pod.resources:
            if sides and topology.on_npus and kubernetes.npu_resource in amounts:
                at = "kubernetes", name, "resources", kind, kubernetes.npu_resource
                yield FieldError(at, "this is worked out from the parallel sizes, so leave it out")
