"""The connector's settings, from vLLM's KVTransferConfig."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, PositiveInt

from ascend_kv.base import config
from ascend_kv.base.config import AnyCase, CommaSeparated, Seconds
from ascend_kv.base.settings import Settings
from ascend_kv.discovery.registration import Registration

_VLLM_DEFAULT_PORT = 14579

ANY_FINGERPRINT = "*"

OnMiss = Literal["auto", "compute", "fail"]


def _require_fingerprint(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{16}", text) and text != ANY_FINGERPRINT:
        raise ValueError(f"expected the 16 hex digits that an engine logs, or {ANY_FINGERPRINT}")
    return text


class ConnectorSettings(Settings, Registration):
    """The keys of `kv_connector_extra_config`."""

    first_lease_s: Seconds = 60.0
    share_prefixes: bool = False
    min_borrow_tokens: PositiveInt = 128
    on_miss: Annotated[OnMiss, AnyCase] = "auto"
    compatible_fingerprints: Annotated[
        tuple[Annotated[str, AnyCase, AfterValidator(_require_fingerprint)], ...], CommaSeparated
    ] = ()


def read(kv_transfer_config: Any, data_parallel_rank: int) -> ConnectorSettings:
    extra = config.extra_config(kv_transfer_config, ConnectorSettings.model_fields.keys() - {"port"})
    kv_port = kv_transfer_config.kv_port
    port = 0 if kv_port in (None, 0, _VLLM_DEFAULT_PORT) else int(kv_port) + data_parallel_rank
    return config.parse(ConnectorSettings, {**extra, "port": port})


def read_if_ours(kv_transfer_config: Any) -> Settings:
    """Reads our connector's settings, if it is configured. Weight sync shares its secret and ports."""
    theirs = getattr(kv_transfer_config, "kv_connector_extra_config", None) or {}
    listed = [
        (each.get("kv_connector"), each.get("kv_connector_extra_config"))
        for each in theirs.get("connectors", ())
    ]
    for name, extra in [(getattr(kv_transfer_config, "kv_connector", None), theirs), *listed]:
        if name == "AscendKVConnector":
            return config.parse(Settings, {**(extra or {}), "port": None})
    return config.parse(Settings, {})
