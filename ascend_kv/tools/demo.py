"""The two halves of `ascend-kv demo`, each for a process of its own. The model runs on the CPU."""

import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from ascend_kv.errors import ConfigError
from ascend_kv.pipe.pipe import AscendPipe


@dataclass
class Setup:
    model: str
    device: int
    port: int
    extra_config: dict[str, Any]
    emulate: str | None  # a CANN release


class _Worker:
    role: str

    def __init__(self, setup: Setup) -> None:
        if setup.emulate:
            from ascend_kv import emulator

            emulator.install(setup.emulate)
        config = SimpleNamespace(
            kv_role=self.role, kv_port=setup.port, kv_connector_extra_config=setup.extra_config
        )
        self._pipe = AscendPipe(0, setup.device, config)
        self.close = self._pipe.close

        import transformers

        self._transformers: Any = transformers
        self._transformers.logging.disable_progress_bar()
        torch.set_grad_enabled(False)
        try:
            self._tokenizer = self._transformers.AutoTokenizer.from_pretrained(setup.model)
            self._model = self._transformers.AutoModelForCausalLM.from_pretrained(
                setup.model, dtype=torch.float32
            )
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot load the model {setup.model!r}: {error}") from None
        self._cache = self._transformers.DynamicCache()

    def _step(self, tokens: list[int]) -> int:
        output = self._model(torch.tensor([tokens]), past_key_values=self._cache, use_cache=True)
        return int(output.logits[0, -1].argmax())

    def _continue_from(self, first: int, count: int) -> list[int]:
        tokens = [first]
        while len(tokens) < count and tokens[-1] != self._tokenizer.eos_token_id:
            tokens.append(self._step(tokens[-1:]))
        return tokens


class Prefiller(_Worker):
    role = "kv_producer"

    def prefill(self, prompt: str) -> int:
        """Returns the prompt's length in tokens."""
        if not (tokens := self._tokenizer.encode(prompt)):
            raise ConfigError("the prompt is empty")
        self._cache = self._transformers.DynamicCache()
        self._first = self._step(tokens)
        return len(tokens)

    def send(self) -> None:
        """The first new token, each layer's keys and values, and None to end."""
        self._pipe.send_tensor(torch.tensor(self._first))
        for layer in self._cache.layers:
            self._pipe.send_tensor(torch.stack([layer.keys, layer.values]))
        self._pipe.send_tensor(None)

    def generate_alone(self, prompt: str, count: int) -> list[int]:
        self.prefill(prompt)
        return self._continue_from(self._first, count)


class Decoder(_Worker):
    """Never sees the prompt."""

    role = "kv_consumer"

    def receive(self) -> tuple[int, float]:
        """Returns the KV's bytes, and the seconds that it took."""
        began = time.perf_counter()
        self._received = []
        while (tensor := self._pipe.recv_tensor()) is not None:
            self._received.append(tensor)
        return sum(layer.nbytes for layer in self._received[1:]), time.perf_counter() - began

    def decode(self, count: int, damage: bool) -> tuple[list[int], str]:
        first, *layers = self._received
        for index, (keys, values) in enumerate(layers):
            self._cache.update(keys, torch.zeros_like(values) if damage else values, index)
        tokens = self._continue_from(int(first), count)
        return tokens, self._tokenizer.decode(tokens, skip_special_tokens=True)
