"""The topology file's fields."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, model_validator

from ascend_kv.base.config import AnyCase, Count, Port, Seconds
from ascend_kv.tools.deploy import values
from ascend_kv.tools.deploy.kubernetes_section import Kubernetes
from ascend_kv.tools.deploy.section import Section, to_field_error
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

FORMAT_VERSION = 1
PIPE_RELEASE = "0.9.1"
OLDEST_CONNECTOR_RELEASE = 0, 23
DEVICES_PER_HOST = {"a2": 8, "a3": 16, "cpu": 0}

Size = Annotated[Count, Field(le=1024)]
FailurePolicy = Annotated[Literal["fail", "recompute"], AnyCase]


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
    """The `proxy` section: where the proxies listen, and their flags."""

    replicas: Annotated[Count, Field(le=16)] | None = None
    host: Ip | None = None
    hosts: Annotated[Ips, Field(max_length=16)] = ()
    port: Port = 8000
    register_port: Port = 8001
    skip_prefill: Annotated[Literal["never", "fallback", "auto"], AnyCase] | None = None
    shutdown_timeout_s: Seconds | None = None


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
    drain_timeout_s: Seconds = 120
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
    def proxy_hosts(self) -> tuple[str, ...]:
        """The address of each of the proxy's replicas."""
        return self.proxy.hosts or (self.proxy.host or self.hosts[0].address,) * (self.proxy.replicas or 1)

    def devices_of(self, host: Host) -> tuple[int, ...]:
        return host.devices or tuple(range(DEVICES_PER_HOST[self.hardware]))

    def interface_of(self, host: Host) -> str:
        return host.interface or self.interface or ("lo" if values.is_loopback(host.address) else "")

    def failure_policy_of(self, side: str) -> str | None:
        return self.sides[side].kv_load_failure_policy or self.kv_load_failure_policy

    def located_connectors(self) -> Iterator[tuple[Location, OtherConnector]]:
        """Yields every entry of `other_connectors`, with its place in the file."""
        for index, connector in enumerate(self.other_connectors):
            yield ("other_connectors", index), connector
        for name, side in self.sides.items():
            for index, connector in enumerate(side.other_connectors):
                yield (name, "other_connectors", index), connector


def parse(source: Source) -> Topology:
    _require_version(source)
    try:
        return Topology.model_validate(source.values)
    except ValidationError as invalid:
        raise source.explain(*(to_field_error(Topology, error) for error in invalid.errors())) from None


def _require_version(source: Source) -> None:
    """Checks the format version. Call it first: another version's fields would all look like errors."""
    if not isinstance(source.values, dict) or source.values.get("version") is None:
        raise source.explain(FieldError(("version",), f"a topology starts with `version: {FORMAT_VERSION}`"))
    if values.typed(found := source.values["version"]) != FORMAT_VERSION:
        message = f"the file is of format {found}, and this ascend-kv reads format {FORMAT_VERSION}"
        raise source.explain(FieldError(("version",), message))
