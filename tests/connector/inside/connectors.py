"""Connectors that the tests load by `kv_connector_module_path`."""

from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

from ascend_kv import emulator
from ascend_kv.connector import AscendKVConnector


class Emulated(AscendKVConnector):
    """The CPU engine's caches stand for NPU memory."""

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        emulator.install()
        torch.npu.set_device(int(self._kv_transfer_config.is_kv_consumer))
        super().register_kv_caches(kv_caches)


class Bystander(KVConnectorBase_V1, SupportsHMA):
    """A neighbour in MultiConnector that never has a hit."""

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc = _nothing

    def get_num_new_matched_tokens(self, *args: Any) -> tuple[int, bool]:
        return 0, False

    def build_connector_meta(self, *args: Any) -> KVConnectorMetadata:
        return KVConnectorMetadata()

    def request_finished_all_groups(self, *args: Any) -> tuple[bool, None]:
        return False, None


class Boaster(Bystander):
    """A neighbour that reports a hit on every prompt's first 128 tokens, and loads nothing."""

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        return max(128 - num_computed_tokens, 0), False
