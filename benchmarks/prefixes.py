"""Holds conversations of three turns with real vLLM servers: with `share_prefixes`, without, and with NIXL.

NixlConnector has `bidirectional_kv_xfer`. P and D have their own cores, and both cache prefixes. A first
token takes the whole of P's request, and then D's own measure of its time to first token: vLLM returns no
`kv_transfer_params` in a stream, and NIXL needs D's.
"""

import os
import random
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from ascend_kv import KVError
from ascend_kv.cli.options import positive
from benchmarks import goals
from benchmarks.servers import Server, prepare_folder

_MODEL = {
    "vocab_size": 1024,
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.05,
}
_TURNS, _QUESTION_TOKENS = 3, 50
_WARM_UP_TOKENS = 160  # enough to be borrowed, so that P has linked to D
_CORES = sorted(os.sched_getaffinity(0))
_HALF = len(_CORES) // 2 or 1

_OURS = {"kv_connector": "AscendKVConnector"}
_SHARING = _OURS | {"kv_connector_extra_config": {"share_prefixes": True}}
_NIXL = {
    "kv_connector": "NixlConnector",
    "kv_buffer_device": "cpu",
    "kv_connector_extra_config": {"bidirectional_kv_xfer": True},
}


class _Turn(NamedTuple):
    """What one turn cost, and its answer."""

    computed: float  # the prompt's tokens, by P
    first_token_ms: float
    held: int  # on D after the answer, beyond the blocks that earlier conversations left held
    answer: list[int]


class _Pair:
    """A prefill and a decode server. They are stopped between conversations, because NIXL's threads spin."""

    def __init__(self, stack: ExitStack, python: Path, folder: Path, transfer: dict[str, Any]) -> None:
        self._servers = self._prefill, self._decode = [
            stack.enter_context(closing(Server(python, folder, transfer | {"kv_role": role}, False)))
            for role in ("kv_producer", "kv_consumer")
        ]
        self._shares = transfer is _SHARING
        self._conversations = 0

    def await_ready(self) -> None:
        for server, cores in zip(self._servers, (_CORES[:_HALF], _CORES[-_HALF:]), strict=True):
            server.await_ready()
            server.pin(cores)
            server.signal(signal.SIGSTOP)

    def converse(self, turns: int, answer_tokens: int) -> list[_Turn]:
        """The nth conversation of every pair has the same questions."""
        self._conversations += 1
        for server in self._servers:
            server.signal(signal.SIGCONT)
        taken = list(self._take_turns(random.Random(self._conversations), turns, answer_tokens))
        for server in self._servers:
            server.signal(signal.SIGSTOP)
        return taken

    def _take_turns(self, chance: random.Random, turns: int, answer_tokens: int) -> Iterator[_Turn]:
        prompt: list[int] = []
        source: dict[str, Any] = {}  # tells P where the last turn's KV is
        held = self._decode.held_blocks()
        for _ in range(turns):
            prompt += chance.choices(range(1024), k=_QUESTION_TOKENS)
            before = self._totals()
            began = time.perf_counter()
            prefilled = self._prefill.complete(prompt, 1, source | {"do_remote_decode": True})
            prefill_s = time.perf_counter() - began
            decoded = self._decode.complete(prompt, answer_tokens, prefilled["kv_transfer_params"])
            self._decode.await_idle()
            on_p, on_d, decode_s = (now - then for now, then in zip(self._totals(), before, strict=True))
            if on_d > 1:
                raise KVError("D computed the prompt itself")
            answer = decoded["choices"][0]["token_ids"]
            yield _Turn(on_p, (prefill_s + decode_s) * 1e3, self._decode.held_blocks() - held, answer)
            prompt += answer
            source = decoded["kv_transfer_params"] or {}
            if self._shares:
                source = {"lender": self._decode.lender()}

    def _totals(self) -> tuple[float, float, float]:
        first_tokens_s = self._decode.metric("time_to_first_token_seconds_sum")
        return self._prefill.computed_tokens(), self._decode.computed_tokens(), first_tokens_s


def _figures(sharing: _Pair, plain: _Pair, nixl: _Pair, rounds: int, tokens: int) -> Iterator[goals.Figure]:
    names = {sharing: "with share_prefixes", plain: "without", nixl: "with NIXL"}
    for pair in names:
        pair.converse(2, _WARM_UP_TOKENS)
    results = goals.interleaved({pair: partial(pair.converse, _TURNS, tokens) for pair in names}, rounds)
    answers = {pair: [turn.answer for turns in results[pair] for turn in turns] for pair in names}
    for pair in sharing, nixl:
        unlike = sum(theirs != base for theirs, base in zip(answers[pair], answers[plain], strict=True))
        name = f"answers {names[pair]} that differ from those without"
        yield goals.Figure(name, unlike, "", f"of {len(answers[pair])}", at_most=0)
    later = {pair: [turn for turns in results[pair] for turn in turns[1:]] for pair in names}
    computed = {pair: median(turn.computed for turn in later[pair]) for pair in names}
    first_ms = {pair: median(turn.first_token_ms for turn in later[pair]) for pair in names}
    for base, most in (plain, 0.3), (nixl, 1):
        name = f"a later turn, {names[sharing]} over {names[base]}"
        yield goals.ratio(f"{name}: P computes", computed[sharing], computed[base], "tokens")
        yield goals.ratio(f"{name}: first token", first_ms[sharing], first_ms[base], "ms", at_most=most)
    for pair, name in names.items():
        held = [max(turns[number].held for turns in results[pair]) for number in range(_TURNS - 1)]
        goal = 0 if pair is sharing else None
        yield goals.Figure(f"blocks held on D between turns, {name}", max(held), "", f"{held}", at_most=goal)


def main() -> None:
    parser = goals.parser(__doc__, rounds=2)
    parser.add_argument("python", type=Path, help="of an environment with vLLM 0.32 for the CPU")
    parser.add_argument("--answer-tokens", type=positive, default=1000, help="default: %(default)s")
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = prepare_folder(stack, _MODEL)
        sharing, plain, nixl = (_Pair(stack, args.python, folder, each) for each in (_SHARING, _OURS, _NIXL))
        for pair in nixl, plain, sharing:
            pair.await_ready()
        goals.show(_figures(sharing, plain, nixl, args.rounds, args.answer_tokens))


if __name__ == "__main__":
    main()
