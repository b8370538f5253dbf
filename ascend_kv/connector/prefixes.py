"""Names each prefix of a request by its content, in terms that no block size or parallel size changes."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from ascend_kv.connector.provenance import ProvenanceTracker
from ascend_kv.control import wire
from ascend_kv.errors import TicketError

STEP = 16
"""The tokens from one digest of a chain to the next."""
DIGEST_BYTES = 16


class Prefixes:
    """A chain of digests over a request's tokens, media, adapter, cache salt and weight version.

    The engine's fingerprint is left to the claim, which knows what an operator has declared compatible.
    """

    def __init__(self, root: bytes, tokens: list[int], media: Iterable[tuple[int, str]]) -> None:
        """`media` has each item's offset and digest. A video and its sound share an offset."""
        self._root = root
        self._tokens = array("q", tokens)
        self._media: defaultdict[int, list[tuple[int, str]]] = defaultdict(list)
        for offset, digest in media:
            self._media[offset // STEP].append((offset, digest))

    @classmethod
    def of(cls, request: Any, tokens: list[int], provenance: ProvenanceTracker) -> "Prefixes":
        """It ends where the content is no longer known: before embeddings, say, or media with a uuid."""
        lora, media = request.lora_request, []
        try:
            adapter = provenance.of(request).lora
        except TicketError:
            adapter = None
        if request.prompt_embeds is not None or (lora and not adapter):
            tokens = []
        for item in request.mm_features:
            if digest := provenance.media.quick([item]):
                media.append((item.mm_position.offset, digest))
            else:
                tokens = tokens[: item.mm_position.offset]
        root = wire.encode((adapter, request.cache_salt, provenance.weights.version.name))
        return cls(_hash(root), tokens, media)

    def __len__(self) -> int:
        return len(self._tokens)

    @cached_property
    def chain(self) -> list[bytes]:
        """Item `i` is the digest of the first `i * STEP` tokens."""
        chain = [self._root]
        for start in range(0, len(self) - STEP + 1, STEP):
            chain.append(self._extend(chain[-1], start, start + STEP))
        return chain

    def digest(self, length: int) -> bytes:
        steps, rest = divmod(length, STEP)
        return self._extend(self.chain[steps], steps * STEP, length) if rest else self.chain[steps]

    def _extend(self, digest: bytes, start: int, end: int) -> bytes:
        tokens = self._tokens[start:end].tobytes()
        media = [each for each in self._media.get(start // STEP, ()) if each[0] < end]
        return _hash(wire.encode((digest, tokens, media)))


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]
