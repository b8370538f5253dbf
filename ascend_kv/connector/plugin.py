"""The entry point that makes the connector and the weight backend known to vLLM by name."""

from contextlib import suppress

from ascend_kv.vllm_support.weight_version import BACKEND


def register() -> None:
    """vLLM calls this in every process, whether it uses us or not. So it loads nothing, and never fails."""
    # A second call finds the name taken. A vLLM that is too old is refused when it loads the class.
    with suppress(ImportError, ValueError):
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        KVConnectorFactory.register_connector("AscendKVConnector", "ascend_kv.connector", "AscendKVConnector")
    with suppress(ImportError, ValueError):
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine(
            BACKEND, "ascend_kv.weights.engine", "AscendKVWeightEngine"
        )
