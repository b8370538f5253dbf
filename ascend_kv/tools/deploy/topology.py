"""The topology file: its fields, and the rules between them."""

import difflib
import re
from collections.abc import Iterator
from ipaddress import IPv4Address
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError, model_validator

from ascend_kv.base import config
from ascend_kv.base.config import AnyCase, Config, Count, Port, Seconds
from ascend_kv.base.versions import series
from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy import values
from ascend_kv.tools.deploy.source import FieldError, Location, Source
from ascend_kv.tools.deploy.values import (
    Devices,
    Flags,
    Interface,
    Ip,
    Ips,
    Json,
    Label,
    Paths,
    Variables,
    Word,
    matching,
)
from ascend_kv.vllm_support.connector_config import ConnectorSettings
from ascend_kv.vllm_support.multi_connector import POOL_NAMES

FORMAT_VERSION = 1
PIPE_RELEASE = "0.9.1"
OLDEST_CONNECTOR_RELEASE = 0, 23
DEVICES_PER_HOST = {"a2": 8, "a3": 16, "cpu": 0}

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
_CONTEXT_FLAG = re.compile(r"(prefill|decode)-context(-parallel(-size)?)?")

Size = Annotated[Count, Field(le=1024)]
FailurePolicy = Annotated[Literal["fail", "recompute"], AnyCase]


class Section(Config):
    """A mapping in the file. Unknown fields are refused, and blank ones take their defaults."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())  # older pydantic warns of model_claim

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value not in (None, "")}


class Host(Section):
    """An entry of `hosts`: a mapping, or just an address."""

    address: Ip
    interface: Interface | None = None
    devices: Devices | None = None
    device_ips: Ips = ()

    @model_validator(mode="before")
    @classmethod
    def _from_address(cls, given: Any) -> Any:
        return {"address": given} if isinstance(given, str) else given


class OtherConnector(Section):
    """An entry of `other_connectors`, under vLLM's own names. Its role defaults to its side's."""

    kv_connector: Annotated[
        str, matching(r"[A-Za-z_]\w*", "a connector's name, such as AscendStoreConnector")
    ]
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] | None = None
    kv_connector_module_path: Word | None = None
    kv_connector_extra_config: Json = Field(default_factory=dict)


class Side(Section):
    """The `prefill` or `decode` section: the number of instances, their parallel sizes and their flags."""

    instances: Size = 1
    dp: Size = 1
    tp: Size = 1
    pp: Size = 1
    pcp: Size = 1
    dcp: Size = 1
    hosts: Ips = ()
    args: Flags = Field(default_factory=dict)
    env: Variables = Field(default_factory=dict)
    prepend_path: Paths = Field(default_factory=dict)
    other_connectors: list[OtherConnector] = Field(default_factory=list)
    kv_load_failure_policy: FailurePolicy | None = None

    @property
    def workers(self) -> int:
        """The number of workers in one engine, which is one data parallel rank. `dcp` adds none."""
        return self.tp * self.pp * self.pcp

    @property
    def shape(self) -> str:
        """The sizes whose product is `workers`, in words."""
        return f"tp {self.tp} x pp {self.pp}" + (f" x pcp {self.pcp}" if self.pcp > 1 else "")


class Proxy(Section):
    """The `proxy` section: where the proxy listens."""

    host: Ip | None = None
    port: Port = 8000
    register_port: Port = 8001


class Kubernetes(Section):
    """The `kubernetes` section: settings that only the manifests use."""

    namespace: Annotated[str, matching(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", "a namespace")] = "default"
    image: Annotated[str, matching(r"\w[-\w./:@]*", "the name of an image")] | None = None
    npu_resource: Annotated[str, matching(r"[-a-z0-9.]+/[-\w.]+", "domain/name")] = "huawei.com/Ascend910"
    model_claim: Annotated[str, matching(r"[a-z0-9][-a-z0-9.]*", "the name of a volume claim")] | None = None


class Topology(Section):
    """The whole topology file."""

    version: int
    name: Label = "ascend-kv"
    model: Word
    hardware: Annotated[Literal["a2", "a3", "cpu"], AnyCase]
    vllm_ascend: Annotated[
        str, matching(r"v?\d+\.\d+\.\d+(rc\d+|\.post\d+)?", "a release, such as 0.23.0")
    ] = "0.23.0"
    hosts: Annotated[list[Host], Field(min_length=1)]
    interface: Interface | None = None
    prefill: Side = Side()
    decode: Side = Side()
    args: Flags = Field(default_factory=dict)
    env: Variables = Field(default_factory=dict)
    prepend_path: Paths = Field(default_factory=dict)
    connector: dict[str, values.Text] = Field(default_factory=dict)
    other_connectors: list[OtherConnector] = Field(default_factory=list)
    kv_load_failure_policy: FailurePolicy | None = None
    proxy: Proxy = Proxy()
    first_port: Annotated[Port, Field(ge=1024)] = 7100
    secret: bool = True
    kubernetes: Kubernetes = Kubernetes()

    @property
    def sides(self) -> dict[str, Side]:
        return {"prefill": self.prefill, "decode": self.decode}

    @property
    def release(self) -> str:
        return self.vllm_ascend.removeprefix("v")

    @property
    def on_npus(self) -> bool:
        return self.hardware != "cpu"

    @property
    def uses_pipe(self) -> bool:
        return self.release == PIPE_RELEASE

    @property
    def proxy_host(self) -> str:
        return self.proxy.host or self.hosts[0].address

    def devices_of(self, host: Host) -> tuple[int, ...]:
        return host.devices or tuple(range(DEVICES_PER_HOST[self.hardware]))

    def interface_of(self, host: Host) -> str:
        return host.interface or self.interface or ("lo" if _is_loopback(host.address) else "")

    def failure_policy_of(self, side: str) -> str | None:
        return self.sides[side].kv_load_failure_policy or self.kv_load_failure_policy

    def located_connectors(self) -> Iterator[tuple[Location, OtherConnector]]:
        """Yields every entry of `other_connectors`, with its place in the file."""
        for index, connector in enumerate(self.other_connectors):
            yield ("other_connectors", index), connector
        for name, side in self.sides.items():
            for index, connector in enumerate(side.other_connectors):
                yield (name, "other_connectors", index), connector


_SECTIONS: dict[object, type[Section]] = {
    "prefill": Side,
    "decode": Side,
    "hosts": Host,
    "proxy": Proxy,
    "kubernetes": Kubernetes,
    "other_connectors": OtherConnector,
}


class _PipeSettings(Config):
    """The `connector` keys that the V0 pipe takes on LLMDataDist's pool."""

    kv_buffer_size: Annotated[float, Field(ge=1)] | None = None
    expiry_s: Seconds | None = None
    timeout_s: Seconds | None = None


def parse(source: Source) -> Topology:
    _require_version(source)
    try:
        topology = Topology.model_validate(source.values)
    except ValidationError as invalid:
        raise source.explain(*map(_to_field_error, invalid.errors())) from None
    rules = (
        _check_release,
        _check_hosts,
        _check_sides,
        _check_context_sizes,
        _check_pipe,
        _check_connector,
        _check_other_connectors,
    )
    if errors := [error for rule in rules for error in rule(topology)]:
        raise source.explain(*errors)
    return topology


def _require_version(source: Source) -> None:
    """Checks the format version. Call it first: another version's fields would all look like errors."""
    if not isinstance(source.values, dict) or source.values.get("version") is None:
        raise source.explain(FieldError(("version",), f"a topology starts with `version: {FORMAT_VERSION}`"))
    if values.typed(found := source.values["version"]) != FORMAT_VERSION:
        message = f"the file is of format {found}, and this ascend-kv reads format {FORMAT_VERSION}"
        raise source.explain(FieldError(("version",), message))


def _to_field_error(error: Any) -> FieldError:
    # Past a key's or a union's marker, pydantic's location is no longer the file's.
    location: Location = error["loc"]
    location = location[: next((at for at, part in enumerate(location) if _is_marker(part)), None)]
    if error["type"] == "missing":
        return FieldError(location, "this field is required")
    if error["type"] == "extra_forbidden":
        section = next((_SECTIONS[part] for part in reversed(location[:-1]) if part in _SECTIONS), Topology)
        return _unknown(location, set(section.model_fields))
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] in ("model_type", "dict_type"):
        message = "expected fields of the form `name: value`"
    elif error["type"] == "list_type" and location[-1] == "other_connectors":
        message = "expected a list; start each connector with `- kv_connector:`"
    elif error["type"] == "string_type":
        message = "expected text; put it in quotes"
    is_shown = isinstance(error["input"], str) and "[key]" not in error["loc"] and location != ("secret",)
    return FieldError(location, f"bad value {error['input']!r}: {message}" if is_shown else message)


def _is_marker(part: str | int) -> bool:
    return isinstance(part, str) and (part == "bool" or part.startswith(("[key]", "list[")))


def _unknown(location: Location, known: set[str]) -> FieldError:
    nearest = difflib.get_close_matches(str(location[-1]).lower(), known, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(sorted(known))}"
    return FieldError(location, f"unknown field; {hint}")


def _is_loopback(address: str) -> bool:
    return IPv4Address(address).is_loopback


def _check_release(topology: Topology) -> Iterator[FieldError]:
    if not topology.on_npus and "vllm_ascend" in topology.model_fields_set:
        yield FieldError(("vllm_ascend",), "the hardware is cpu, which runs plain vLLM")
    elif not topology.uses_pipe and series(topology.release) < OLDEST_CONNECTOR_RELEASE:
        yield FieldError(("vllm_ascend",), f"choose 0.23.0 or later, or {PIPE_RELEASE} for the V0 pipe")


def _check_hosts(topology: Topology) -> Iterator[FieldError]:
    addresses = [host.address for host in topology.hosts]
    everywhere = [*addresses, topology.proxy_host]
    for index, host in enumerate(topology.hosts):
        if host.address in addresses[:index]:
            yield FieldError(("hosts", index), f"{host.address} is listed twice")
        if _is_loopback(host.address) and not all(map(_is_loopback, everywhere)):
            yield FieldError(("hosts", index), f"the other hosts cannot reach {host.address}")
        if host.devices and not topology.on_npus:
            yield FieldError(("hosts", index, "devices"), "the hardware is cpu, which has no devices")
        wanted = len(topology.devices_of(host)) if topology.uses_pipe else 0
        if len(host.device_ips) != wanted:
            needed = f"the V0 pipe needs one for each of the {wanted} devices (hccn_tool -i N -ip -g)"
            yield FieldError(
                ("hosts", index, "device_ips"), needed if wanted else "only the V0 pipe takes them"
            )
    if _is_loopback(topology.proxy_host) and len(addresses) > 1 and not all(map(_is_loopback, addresses)):
        yield FieldError(("proxy", "host"), f"the other hosts cannot reach {topology.proxy_host}")
    if unnamed := [host.address for host in topology.hosts if not topology.interface_of(host)]:
        yield FieldError(("interface",), f"name the network interface that has {unnamed[0]}, such as eth0")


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
            yield _unknown(("connector", key), known)
        else:
            try:
                config.parse(settings, {key: value})
            except ConfigError as error:
                yield FieldError(("connector", key), str(error))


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
