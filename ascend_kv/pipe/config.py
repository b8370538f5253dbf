"""A pipe's settings, from a dict, a KVTransferConfig or any object with its fields."""

import os
import re
from collections.abc import Mapping
from ipaddress import IPv4Address
from types import SimpleNamespace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ascend_kv.base import config
from ascend_kv.base.config import AnyCase, CommaSeparated, Count, Port, Seconds
from ascend_kv.base.net import Address
from ascend_kv.base.settings import DATADIST_KEYS, Settings, transport_or
from ascend_kv.discovery.registration import Registration
from ascend_kv.errors import ConfigError

_VLLM_FIELDS = ("kv_role", "kv_rank", "kv_ip", "kv_port", "kv_buffer_device", "kv_buffer_size")
_UNUSED_VLLM_FIELDS = {
    "kv_connector",
    "kv_connector_module_path",
    "kv_parallel_size",
    "kv_load_failure_policy",
    "engine_id",
}
_EXTRA = "kv_connector_extra_config"
_SHARED_KEYS = {
    "host",
    "port_range",
    "lease_s",
    "max_lease_s",
    "timeout_s",
    "threads",
    "secret",
    "secret_file",
    "staging_bytes",
    *DATADIST_KEYS,
}
_WAIT_VARIABLE = "LLMDATADIST_SYNC_CACHE_WAIT_TIME"

VLLM_BUFFER_SIZE = 10**9


def _whole_bytes(value: object) -> object:
    """Converts a size such as 1e9 to an int. vLLM's field is a float."""
    try:
        return int(float(value)) if isinstance(value, str | float) else value
    except (ValueError, OverflowError):
        return value


DeviceIps = Annotated[tuple[IPv4Address, ...], CommaSeparated]


class PipeConfig(Registration):
    """The fields of KVTransferConfig that a pipe uses, and its keys in kv_connector_extra_config."""

    kv_role: Annotated[Literal["kv_producer", "kv_consumer", "kv_both"], AnyCase]
    kv_rank: int | None = None
    kv_ip: str = "127.0.0.1"
    kv_port: Port = 14579
    kv_buffer_device: Annotated[str, AnyCase] = "cpu"
    kv_buffer_size: Annotated[Count, BeforeValidator(_whole_bytes)] = VLLM_BUFFER_SIZE
    transport: Annotated[str, AnyCase, transport_or("auto", "pool")] = "auto"
    expiry_s: Seconds = 60.0
    prefill_device_ips: DeviceIps = ()
    prompt_device_ips: DeviceIps = ()
    decode_device_ips: DeviceIps = ()
    llmdatadist_comm_port: Port = 26000
    sync_wait_ms: Count | None = Field(None, validation_alias=_WAIT_VARIABLE)

    @property
    def producer_ips(self) -> tuple[IPv4Address, ...]:
        """The producers' device IPs. vllm-ascend's example scripts call them prompt_device_ips."""
        return self.prefill_device_ips or self.prompt_device_ips

    def producer_address(self, rank: int) -> Address:
        return self._device_address(self.producer_ips, rank)

    def consumer_address(self, rank: int) -> Address:
        return self._device_address(self.decode_device_ips, rank)

    def _device_address(self, ips: tuple[IPv4Address, ...], rank: int) -> Address:
        return Address(str(ips[rank % len(ips)]), self.llmdatadist_comm_port)

    @property
    def listens(self) -> bool:
        """Whether this side is the one at kv_ip and kv_port."""
        return self.kv_role == "kv_producer" or (self.kv_role == "kv_both" and not self.kv_rank)

    @property
    def uses_pool(self) -> bool:
        has_ips = bool(self.producer_ips or self.decode_device_ips)
        return self.transport == "pool" or (self.transport == "auto" and has_ips)

    @model_validator(mode="after")
    def _require_consistency(self) -> "PipeConfig":
        if self.prompt_device_ips and self.prompt_device_ips != self.producer_ips:
            raise ValueError(
                "prefill_device_ips and prompt_device_ips are one setting, but their values differ"
            )
        if self.uses_pool and not (self.producer_ips and self.decode_device_ips):
            raise ValueError("LLMDataDist's pool needs both prefill_device_ips and decode_device_ips")
        if re.fullmatch(r"[^:]+:\d+", self.kv_ip) and not self.uses_pool:
            raise ValueError(f"bad value {self.kv_ip!r} for kv_ip: the port goes in kv_port")
        if self.uses_pool and self.kv_role == "kv_both":
            raise ValueError("bad value 'kv_both' for kv_role: LLMDataDist's pool carries one way only")
        return self


def read(kv_transfer_config: Any) -> tuple[PipeConfig, Settings]:
    if isinstance(kv_transfer_config, Mapping):
        kv_transfer_config = _from_dict(kv_transfer_config)
    elif not hasattr(kv_transfer_config, "kv_role"):
        kind = type(kv_transfer_config).__name__
        raise ConfigError(
            f"kv_transfer_config must be a dict or a KVTransferConfig with kv_role, not a {kind}"
        )
    extra = config.extra_config(
        kv_transfer_config, _SHARED_KEYS | PipeConfig.model_fields.keys() - {"sync_wait_ms"}
    )
    fields = {name: getattr(kv_transfer_config, name, None) for name in _VLLM_FIELDS}
    pipe = config.parse(PipeConfig, {_WAIT_VARIABLE: os.environ.get(_WAIT_VARIABLE), **fields, **extra})

    shared = {"timeout_s": pipe.sync_wait_ms and pipe.sync_wait_ms / 1000}
    shared |= {key: extra[key] for key in _SHARED_KEYS & extra.keys()}
    return pipe, config.parse(Settings, {**shared, "transport": None if pipe.uses_pool else pipe.transport})


def _from_dict(given: Mapping[str, Any]) -> SimpleNamespace:
    """Reads a dict as a KVTransferConfig. The extra config's keys may stand beside vLLM's own fields."""
    extra = given.get(_EXTRA) or {}
    if isinstance(extra, Mapping):
        beside = {key: value for key, value in given.items() if key not in {*_UNUSED_VLLM_FIELDS, _EXTRA}}
        if twice := [key for key in beside.keys() & extra.keys() if beside[key] != extra[key]]:
            raise ConfigError(f"{twice[0]} has one value inside {_EXTRA} and another beside it")
        extra = {**beside, **extra}
    return SimpleNamespace(kv_connector_extra_config=extra)
