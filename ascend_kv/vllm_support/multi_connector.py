"""What may stand beside our connector in MultiConnector's list. This imports no vLLM."""

from collections.abc import Iterable, Mapping
from typing import Any

from ascend_kv.errors import ConfigError

POOL_NAMES = "AscendStoreConnector", "MooncakeConnectorStoreV1"
"""What vllm-ascend calls its KV pool."""

_SHARED_BUFFERS = "layerwise_num_shared_buffers"


def require_safe_neighbours(connectors: Iterable[Mapping[str, Any]]) -> None:
    """Refuses the entries of MultiConnector's `connectors` beside which we would serve wrong KV."""
    for entry in connectors:
        name, extra = entry.get("kv_connector"), entry.get("kv_connector_extra_config") or {}
        if name in POOL_NAMES and extra.get("use_layerwise") and extra.get(_SHARED_BUFFERS) is not None:
            raise ConfigError(
                f"{name} with {_SHARED_BUFFERS} is not supported: layers take turns in those buffers, "
                "so a prompt's blocks do not hold its KV"
            )
