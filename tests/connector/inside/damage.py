"""A worker extension for the controls, in which spoilt KV must change the output."""

from typing import Any

import torch


class Damage:
    vllm_config: Any

    @torch.inference_mode()
    def zero_blocks(self, blocks_by_layer: dict[str, list[int]]) -> None:
        layers = self.vllm_config.compilation_config.static_forward_context
        for name, blocks in blocks_by_layer.items():
            caches = layers[name].kv_cache
            for cache in caches if isinstance(caches, list | tuple) else [caches]:
                cache[blocks] = 0
