"""Registers the V0 connector through vLLM's plug-in entry point."""

from contextlib import suppress


def register() -> None:
    """Registers the connector if vLLM has V0. vLLM calls this in every process, perhaps twice."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if hasattr(KVConnectorFactory, "create_connector_v0"):
        with suppress(ValueError):  # already registered
            KVConnectorFactory.register_connector(
                "AscendPipeConnector", "ascend_kv.pipe.v0_connector", "AscendPipeConnector"
            )
