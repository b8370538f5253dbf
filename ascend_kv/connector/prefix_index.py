"""Which prefixes lie in which blocks. It holds no block, and forgets an entry when one is reused."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from ascend_kv.connector.prefixes import STEP
from ascend_kv.sharding.tables import NULL_BLOCK

Tables = Sequence[Sequence[int]]


class Entry(NamedTuple):
    """A length at which a request can resume, and the blocks that it needs."""

    tokens: int
    matched: int  # the tokens that must be equal: more, if a draft layer's KV depends on later ones
    digest: bytes  # of those
    tables: Tables
    batch: int  # after which of the workers' fences the blocks are written
    is_cacheable_only: bool = False  # it lacks what no prefix cache keeps, such as rings

    @property
    def blocks(self) -> set[int]:
        return set(chain(*self.tables)) - {NULL_BLOCK}


class PrefixIndex:
    """Entries by the last digest of the chain that they match. It is not thread-safe."""

    def __init__(self, stride: int | None) -> None:
        """With a `stride`, each entry has only the blocks of that many tokens, after the entry before it.

        That suits full attention, which resumes after any block. A window or a state resumes only where it
        was kept, so there each entry has all its blocks.
        """
        self._stride = stride
        self._entries: dict[bytes, Entry] = {}
        self._keys: defaultdict[int, set[bytes]] = defaultdict(set)  # by block

    def __contains__(self, block: int) -> bool:
        return block in self._keys

    def add(self, key: bytes, entry: Entry) -> None:
        """Replaces any entry of that key, since the newer blocks will be reused later."""
        if (known := self._entries.get(key)) and (known.digest, known.tables) == (entry.digest, entry.tables):
            return
        self._remove(key)
        self._entries[key] = entry
        for block in entry.blocks:
            self._keys[block].add(key)

    def forget(self, block: int) -> None:
        for key in list(self._keys.get(block, ())):
            self._remove(key)

    def clear(self) -> None:
        self._entries.clear()
        self._keys.clear()

    def longest(self, digests: Sequence[bytes], at_most: int) -> Entry | None:
        """The longest entry that matches a chain, with all its blocks.

        One that ends between two digests matches only up to the first, so the claim must check the rest.
        """
        found = [entry for entry in map(self._entries.get, digests[: at_most // STEP + 1]) if entry]
        found = [entry for entry in found if entry.matched <= at_most]
        if not self._stride:
            return found[-1] if found else None
        run = [entry for number, entry in enumerate(found, 1) if entry.tokens == number * self._stride]
        if not run:
            return None
        tables = [list(chain(*parts)) for parts in zip(*(entry.tables for entry in run), strict=True)]
        return run[-1]._replace(tables=tables, batch=max(entry.batch for entry in run))

    def _remove(self, key: bytes) -> None:
        entry = self._entries.pop(key, None)
        for block in entry.blocks if entry else ():
            self._keys[block].discard(key)
            if not self._keys[block]:
                del self._keys[block]
