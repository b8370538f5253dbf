"""The vLLM connector. docs/vllm.md is its manual.

    connector            vLLM's hooks, passed on to the three parts below
    producer, consumer   in the scheduler: offer finished prefills; claim tickets and order loads
    worker               in each worker: serve leases, and carry out loads
    misses               in the scheduler: whether a decoder may compute what it cannot load
    scheduler            in the scheduler: what takes its private state, such as failing one request
    membership           in the scheduler: register with a proxy
    params               what travels in `kv_transfer_params`
    caches               what the bytes of each cache tensor mean
    shards, tables       which rank holds which heads, and which block pairs with which
    route                those three, combined into plans
    weights              which version of the weights an engine has
    versions             every difference between vLLM versions
    ascend               what vllm-ascend does differently

Only `connector`, `metrics`, `scheduler` and `versions` import vLLM.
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
