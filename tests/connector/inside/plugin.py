from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from ascend_kv.connector.plugin import register


class Plugin:
    def __init__(self) -> None:
        register()
        register()

    def load_connector(self) -> None:
        KVConnectorFactory._registry["AscendKVConnector"]()
