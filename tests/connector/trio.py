"""A prefill engine, a decode engine, and a plain engine to compare them with."""

import random
import secrets
from collections import Counter
from typing import Any, NamedTuple

from tests.support import eventually

from .processes import Nursery, Remote

BLOCK_BYTES = 4 * 2 * 4 * 64 * 32 * 4  # of "llama": layers, K and V, heads, channels, tokens, float32
COMPUTED = "prompt_tokens_by_source:local_compute"
CACHED = "prompt_tokens_by_source:local_cache_hit"
LOADED = "prompt_tokens_by_source:external_kv_transfer"
TO_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
PRODUCER = {"transfer": {"kv_role": "kv_producer"}}
CONSUMER = {"transfer": {"kv_role": "kv_consumer"}}


def prompt_of(length: int, seed: int = 0) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(3, 1000), k=length)


def new_salt() -> str:
    """Keeps one case's blocks from another's, in every prefix cache."""
    return secrets.token_hex(8)


class Decoded(NamedTuple):
    tokens: list[int]
    reason: str
    counted: Counter[str]  # how D's metrics rose


class Trio(NamedTuple):
    p: Remote
    d: Remote
    single: Remote

    @classmethod
    def start(cls, nursery: Nursery, family: str, p: Any = None, d: Any = None, **common: Any) -> "Trio":
        options = [common | PRODUCER | (p or {}), common | CONSUMER | (d or {}), common]
        trio = cls(*nursery.engines(family, *options))
        # Fresh engines hand out the same block ids, which would hide a wrong mapping.
        trio.p.generate(prompt_of(200), salt=new_salt(), max_tokens=1)
        return trio

    def alone(self, prompt: list[int], **sampling: Any) -> list[int]:
        return self.single.generate(prompt, salt=new_salt(), **sampling)["tokens"]

    def prefill(self, prompt: list[int], salt: str, **options: Any) -> dict[str, Any]:
        return self.p.generate(prompt, TO_PREFILL, salt, max_tokens=1, **options)["params"]

    def decode(self, prompt: list[int], params: Any, salt: str, **sampling: Any) -> Decoded:
        before = self.d.metrics()
        return self.finish(self.d.submit(prompt, params, salt, **sampling), before)

    def finish(self, name: str, before: Counter[str]) -> Decoded:
        answer = self.d.collect(name)
        return Decoded(answer["tokens"], answer["reason"], self.d.metrics() - before)

    def hand_over(self, prompt: list[int], salt: str = "") -> Decoded:
        salt = salt or new_salt()
        decoded = self.decode(prompt, self.prefill(prompt, salt), salt)
        self.await_empty()
        return decoded

    def claimed(self, prompt: list[int], salt: str) -> str:
        """Leaves D paused, with a request that holds its lease and has read nothing."""
        self.d.pause()
        name = self.d.submit(prompt, self.prefill(prompt, salt), salt)
        self.d.await_claims()
        return name

    def await_empty(self) -> None:
        """Waits for less than a lease's first term, so expiry cannot be what freed the blocks."""
        assert eventually(lambda: self.p.used_blocks() == self.d.used_blocks() == 0, timeout_s=30)

    def kill(self) -> None:
        for engine in self:
            engine.kill()
