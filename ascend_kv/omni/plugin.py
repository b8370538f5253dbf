"""The entry point that registers the connector with vllm-omni."""

from typing import Any

_NAME = "AscendKVConnector"


def register() -> None:
    """Registers the connector. vllm-omni calls this in every process, perhaps twice, even if it is unused."""
    try:
        from vllm_omni.distributed.omni_connectors.factory import OmniConnectorFactory
    except ImportError:
        return
    if _NAME not in OmniConnectorFactory.list_registered_connectors():
        OmniConnectorFactory.register_connector(_NAME, _create)


def _create(extra: dict[str, Any]) -> Any:
    from ascend_kv.omni.connector import AscendKVConnector

    return AscendKVConnector(extra)
