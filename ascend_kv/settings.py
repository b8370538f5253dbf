"""The settings that a Node, a pipe and a connector have in common. docs/configuration.md explains each."""

import os
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, SecretBytes

from ascend_kv.config import AnyCase, Config, Count, PortOrZero, PortRange, Seconds


def _secret_from_environment() -> SecretBytes | None:
    secret = os.environ.get("ASCEND_KV_SECRET", "").strip()
    return SecretBytes(secret.encode()) if secret else None


def _usable_cores() -> int:
    # Past four threads a copy is bound by memory, and the model needs the cores.
    return min(len(os.sched_getaffinity(0)), 4)


class Settings(Config):
    transport: Annotated[Literal["auto", "local", "tcp", "datadist"], AnyCase] = "auto"
    host: str | None = None
    port: PortOrZero = 0
    port_range: PortRange | None = None
    lease_s: Seconds = 9.0
    max_lease_s: Seconds = 3600.0
    timeout_s: Seconds = 10.0
    threads: Annotated[Count, Field(le=256)] = Field(default_factory=_usable_cores)
    secret: SecretBytes | None = Field(default_factory=_secret_from_environment)
    route: Annotated[Literal["auto", "direct", "packed"], AnyCase] = "auto"
    staging_bytes: Annotated[Count, Field(ge=1 << 20)] = 128 << 20
    datadist_mode: Annotated[Literal["listen", "hixl"], AnyCase] = "listen"
    link_profile: Annotated[str, BeforeValidator(str)] | None = None

    @property
    def free_ports(self) -> Sequence[int]:
        """Where to look for a free port. 0 leaves it to the kernel."""
        return range(self.port_range[0], self.port_range[1] + 1) if self.port_range else [0]

    @property
    def secret_bytes(self) -> bytes:
        """Empty when there is no secret."""
        return self.secret.get_secret_value() if self.secret else b""
