"""The prefill and decode workers of `ascend-kv demo`. Each has its own process, and a model on the CPU."""

import inspect
import time
from dataclasses import dataclass
from typing import Any

import torch

from ascend_kv.errors import ConfigError
from ascend_kv.pipe.pipe import AscendPipe


@dataclass
class Setup:
    """The arguments of one demo worker."""

    model: str
    device: int
    port: int
    extra_config: dict[str, Any]
    emulate: str | None  # a CANN release


class _Worker:
    """A transformers model with its KV cache, and one end of an `AscendPipe`."""

    role: str

    def __init__(self, setup: Setup) -> None:
        if setup.emulate:
            from ascend_kv import emulator

            emulator.install(setup.emulate)
        config = {"kv_role": self.role, "kv_port": setup.port, **setup.extra_config}
        self._pipe = AscendPipe(0, setup.device, config)
        self.close = self._pipe.close

        import transformers

        self._transformers: Any = transformers
        self._transformers.logging.disable_progress_bar()
        torch.set_grad_enabled(False)
        try:
            self._tokenizer = self._transformers.AutoTokenizer.from_pretrained(setup.model)
            self._model = self._transformers.AutoModelForCausalLM.from_pretrained(setup.model).float()
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot load the model {setup.model!r}: {error}") from None
        self._cache = self._transformers.DynamicCache()
        takes = inspect.signature(self._model.forward).parameters
        self._cache_argument = "cache" if "cache" in takes else "past_key_values"  # its older name

    def _step(self, tokens: list[int]) -> int:
        output = self._model(torch.tensor([tokens]), use_cache=True, **{self._cache_argument: self._cache})
        return int(output.logits[0, -1].argmax())

    def _continue_from(self, first: int, count: int) -> list[int]:
        tokens = [first]
        while len(tokens) < count and tokens[-1] != self._tokenizer.eos_token_id:
            tokens.append(self._step(tokens[-1:]))
        return tokens


class Prefiller(_Worker):
    """The worker that computes the prompt's KV cache and sends it."""

    role = "kv_producer"

    def prefill(self, prompt: str) -> int:
        """Computes the prompt's KV cache and the first new token. Returns the prompt's token count."""
        if not (tokens := self._tokenizer.encode(prompt)):
            raise ConfigError("the prompt is empty")
        self._cache = self._transformers.DynamicCache()
        self._first = self._step(tokens)
        return len(tokens)

    def send(self) -> None:
        """Sends the first new token, then each layer's keys and values, then None to mark the end."""
        self._pipe.send_tensor(torch.tensor(self._first))
        for keys, values, *_ in self._cache:
            self._pipe.send_tensor(torch.stack([keys, values]))
        self._pipe.send_tensor(None)

    def generate_alone(self, prompt: str, count: int) -> list[int]:
        """Generates in this process with no transfer, as the reference for the decoder's tokens."""
        self.prefill(prompt)
        return self._continue_from(self._first, count)


class Decoder(_Worker):
    """The worker that generates from the received KV cache. It never sees the prompt."""

    role = "kv_consumer"

    def receive(self) -> tuple[int, float]:
        """Receives what `Prefiller.send` sends. Returns the KV cache's size in bytes, and the seconds."""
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
