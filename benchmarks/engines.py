"""Compares AscendKVConnector with NixlConnector in real vLLM servers, on the same cores.

Measures D's time to first token, how long P holds the blocks, and what a connector adds to an idle step.
"""

import json
import os
import random
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from ascend_kv import KVError
from benchmarks import goals
from benchmarks.servers import Server, prepare_folder

# A wide KV cache on a narrow model, so that compute time does not hide the transfer time.
_MODEL = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}
_TOKEN_KIB = 32
_LOADS = (128, 0), (1024, 0), (1024, 2)  # the prompt's tokens, and the other requests that D is decoding
_IDLE_STEPS = 100
_CORES = sorted(os.sched_getaffinity(0))
_HALF = len(_CORES) // 2 or 1
_AFFINITIES = {"shared cores": (_CORES, _CORES), "own cores": (_CORES[:_HALF], _CORES[-_HALF:])}


class _Times(NamedTuple):
    """D's time to first token, and the time that P held the blocks, for one request."""

    first_token_ms: float
    held_ms: float


class _Pair:
    """A prefill and a decode server. They are stopped between measurements, because NIXL's threads spin."""

    def __init__(self, stack: ExitStack, python: Path, folder: Path, transfer: dict[str, Any]) -> None:
        self._servers = self._prefill, self._decode = [
            stack.enter_context(closing(Server(python, folder, {**transfer, "kv_role": role})))
            for role in ("kv_producer", "kv_consumer")
        ]

    def await_ready(self) -> None:
        for server in self._servers:
            server.await_ready()
            server.signal(signal.SIGSTOP)

    def hand_over(self, affinity: str, tokens: int, others: int) -> _Times:
        prompt = _prompt(tokens)
        with self._running(affinity):
            loaded = self._decode.loaded_tokens()
            prefilled = self._prefill.complete(prompt, 1, {"do_remote_decode": True})
            with ExitStack() as decoding:
                for _ in range(others):
                    decoding.enter_context(self._decode.decoding(_prompt(8)))
                began = time.perf_counter()
                decoded = self._decode.complete(prompt, 1, prefilled["kv_transfer_params"])
                first_token_s = time.perf_counter() - began
            self._decode.await_idle()
            held_s = self._prefill.next_timing()["held_s"]
            if self._decode.loaded_tokens() - loaded < tokens - 1:
                raise KVError("D computed the prompt itself")
        if decoded["choices"][0]["token_ids"] != prefilled["choices"][0]["token_ids"]:
            raise KVError("D's first token differs from P's")
        return _Times(first_token_s * 1e3, held_s * 1e3)

    def idle_step_us(self) -> float:
        """Returns the time spent in the connector's hooks in a decode step with nothing to transfer."""
        with self._running("own cores"):
            self._decode.complete(_prompt(8), _IDLE_STEPS)
            return float(median(self._decode.next_timing()["steps_s"][-_IDLE_STEPS:])) * 1e6

    @contextmanager
    def _running(self, affinity: str) -> Iterator[None]:
        for server, cores in zip(self._servers, _AFFINITIES[affinity], strict=True):
            server.pin(cores)
            server.signal(signal.SIGCONT)
        yield
        for server in self._servers:
            server.signal(signal.SIGSTOP)


def _prompt(tokens: int) -> list[int]:
    return random.choices(range(1024), k=tokens)


def _figures(ours: _Pair, nixl: _Pair, rounds: int) -> Iterator[goals.Figure]:
    basis = f"NixlConnector's take {nixl.idle_step_us():.3g} us"
    yield goals.Figure("our hooks in an idle step", ours.idle_step_us(), " us", basis, at_most=50)
    cases = [(affinity, *load) for affinity, load in product(_AFFINITIES, _LOADS)]
    trials = {(pair, case): partial(pair.hand_over, *case) for pair in (ours, nixl) for case in cases}
    results = goals.interleaved(trials, 1 + rounds)
    for affinity, tokens, others in cases:
        own, peer = (
            _Times(*map(median, zip(*results[pair, (affinity, tokens, others)][1:], strict=True)))
            for pair in (ours, nixl)
        )
        case = f"{tokens} tokens ({tokens * _TOKEN_KIB >> 10} MiB) beside {others} others, {affinity}"
        most = 0.6 if tokens == 1024 else 1
        yield goals.ratio(
            f"{case}: D's first token", own.first_token_ms, peer.first_token_ms, "ms", at_most=most
        )
        yield goals.ratio(f"{case}: P's hold", own.held_ms, peer.held_ms, "ms")


def main() -> None:
    parser = goals.parser(__doc__, rounds=9)
    parser.add_argument("python", type=Path, help="of an environment with vLLM 0.32 for the CPU")
    parser.add_argument(
        "--nixl", type=json.loads, default={}, metavar="JSON", help="NixlConnector's extra config"
    )
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = prepare_folder(stack, _MODEL)
        start = partial(_Pair, stack, args.python, folder)
        ours = start({"kv_connector": "AscendKVConnector"})
        nixl = start(
            {
                "kv_connector": "NixlConnector",
                "kv_buffer_device": "cpu",
                "kv_connector_extra_config": args.nixl,
            }
        )
        for pair in nixl, ours:
            pair.await_ready()
        goals.show(_figures(ours, nixl, args.rounds))


if __name__ == "__main__":
    main()
