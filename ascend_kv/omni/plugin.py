"""The entry point that makes the connector known to vllm-omni by name."""

from typing import Any

_NAME = "AscendKVConnector"


def register() -> None:
    """vllm-omni calls this in every process, perhaps twice, whether it uses us or not."""
    try:
        from vllm_omni.distributed.omni_connectors.factory import OmniConnectorFactory
    except ImportError:
        return
    if _NAME not in OmniConnectorFactory.list_registered_connectors():
        OmniConnectorFactory.register_connector(_NAME, _create)


def _create(extra: dict[str, Any]) -> Any:
    from ascend_kv.omni.connector import AscendKVConnector

    return AscendKVConnector(extra)
