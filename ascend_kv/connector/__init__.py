"""The vLLM connector. docs/vllm.md is its manual.

connector            vLLM's hooks, passed on to the parts below
producer, consumer   in the scheduler: lease finished prefills; claim tickets and start loads
misses, membership   in the scheduler: whether a decoder may prefill; registering with a proxy
provenance           in the scheduler: what computed a request's KV, with `lora` and `media` as its parts
deadlocks            in the scheduler: ends the waits that leases would keep up
worker               in each worker: serves leases and loads KV, through a TransferAgent
metadata             what the scheduler and its workers tell each other
params               what P tells D in `kv_transfer_params`
stats, metrics       measurements, and how vLLM shows them
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ascend_kv.connector.connector import AscendKVConnector

__all__ = ["AscendKVConnector"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ascend_kv.connector.connector import AscendKVConnector

    return AscendKVConnector
