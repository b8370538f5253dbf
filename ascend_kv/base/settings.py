"""The settings that a Node, a pipe and a connector have in common. docs/configuration.md explains each."""

import codecs
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretBytes, model_validator

from ascend_kv.base.config import AnyCase, Config, Count, PortOrZero, PortRange, Seconds
from ascend_kv.base.resources import capacity_errors

TRANSPORTS = {
    "local": "ascend_kv.transports.host.transport:HostTransport",
    "tcp": "ascend_kv.transports.host.transport:HostTransport",
    "datadist": "ascend_kv.transports.datadist.transport:DatadistTransport",
}
"""The class behind each value of the setting `transport`, but for `auto`."""


DATADIST_KEYS = (
    "datadist_mode",
    "local_comm_res",
    "rdma_traffic_class",
    "rdma_service_level",
    "max_registered_bytes",
    "link_profile",
)


def transport_or(*others: str) -> AfterValidator:
    """Accepts the name of a transport, or one of `others`."""

    def require_known(name: str) -> str:
        if name not in (*others, *TRANSPORTS):
            raise ValueError(f"choose from {', '.join([*others, *TRANSPORTS])}")
        return name

    return AfterValidator(require_known)


def _read_secret(path: str) -> bytes:
    try:
        with capacity_errors():
            secret = Path(path).expanduser().read_bytes().removeprefix(codecs.BOM_UTF8).strip()
    except OSError as error:
        raise ValueError(f"cannot read the secret file {path}: {error.strerror}") from None
    if not secret:
        raise ValueError(f"the secret file {path} is empty")
    return secret


def _usable_cores() -> int:
    # Past four threads a copy is bound by memory, and the model needs the cores.
    return min(len(os.sched_getaffinity(0)), 4)


class Settings(Config):
    """The transport, addresses, timeouts and secret of one process."""

    transport: Annotated[str, AnyCase, transport_or("auto")] = "auto"
    host: str | None = None
    port: PortOrZero = 0
    port_range: PortRange | None = None
    lease_s: Seconds = 9.0
    max_lease_s: Seconds = 3600.0
    timeout_s: Seconds = 10.0
    threads: Annotated[Count, Field(le=256)] = Field(default_factory=_usable_cores)
    secret: SecretBytes | None = None
    secret_file: Annotated[str, BeforeValidator(str)] | None = None
    route: Annotated[Literal["auto", "direct", "packed"], AnyCase] = "auto"
    staging_bytes: Annotated[Count, Field(ge=1 << 20)] = 128 << 20
    datadist_mode: Annotated[Literal["auto", "listen", "hixl"], AnyCase] | None = None
    local_comm_res: Annotated[str, BeforeValidator(str)] | None = None
    rdma_traffic_class: Annotated[int, Field(ge=0, le=252, multiple_of=4)] | None = None
    rdma_service_level: Annotated[int, Field(ge=0, le=7)] | None = None
    max_registered_bytes: Annotated[float, Field(ge=1)] | None = None
    link_profile: Annotated[str, BeforeValidator(str)] | None = None

    @property
    def free_ports(self) -> Sequence[int]:
        """The ports among which to look for a free one. 0 leaves the choice to the kernel."""
        return range(self.port_range[0], self.port_range[1] + 1) if self.port_range else [0]

    @property
    def secret_bytes(self) -> bytes:
        """The secret, or empty bytes if there is none."""
        return self.secret.get_secret_value() if self.secret else b""

    @model_validator(mode="before")
    @classmethod
    def _find_secret(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Fills in the secret. Arguments win over the environment, and in each a value over a file."""
        secret, path = given.get("secret"), given.get("secret_file")
        if secret is None and path is None:
            secret = os.environ.get("ASCEND_KV_SECRET", "").strip() or None
            path = os.environ.get("ASCEND_KV_SECRET_FILE", "").strip()
        return {**given, "secret": _read_secret(str(path)) if secret is None and path else secret}
