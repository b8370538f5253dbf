"""The workloads of a benchmark: the sizes of its caches, and how many of their blocks a request pulls."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ascend_kv.errors import ConfigError

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Workload:
    """The sizes of a set of caches, and the number of their blocks that one request pulls."""

    name: str
    block_bytes: tuple[int, ...]  # for each cache tensor
    blocks: int
    pulled: int
    strided: bool = False  # pulls only even blocks, so that no two copies can be merged
    tokens_per_block: int = 1
    heads: int = 1  # of each token; tensor-parallel ranks divide them
    # Further cache groups, of windows or states. However long a request is, it pulls at most their `pulled`.
    bounded: tuple["Workload", ...] = ()
    summary: str = ""  # of a model's cache, in words

    @property
    def size(self) -> int:
        return sum(self.block_bytes) * self.pulled + self.bounded_size(self.pulled)

    @property
    def segment_bytes(self) -> int:
        """The mean size of the blocks that a request pulls."""
        return self.size // sum(min(group.pulled, self.pulled) for group, _ in self.caches())

    def bounded_size(self, blocks: int) -> int:
        """Returns the bytes that a request of so many blocks pulls from the bounded groups."""
        return sum(sum(group.block_bytes) * min(group.pulled, blocks) for group in self.bounded)

    def caches(self) -> Iterator[tuple["Workload", int]]:
        """Yields each cache tensor's group and block size."""
        return ((group, size) for group in (self, *self.bounded) for size in group.block_bytes)

    def heads_of(self, rank: int, tp: int) -> range:
        """Returns a rank's KV heads, as vLLM shards them. With more ranks than heads, ranks share one."""
        if max(self.heads, tp) % min(self.heads, tp):
            raise ConfigError(f"{self.heads} KV heads cannot be shared among {tp} tensor-parallel ranks")
        first = rank * self.heads // tp
        return range(first, first + max(self.heads // tp, 1))

    def with_heads(self, heads: int) -> "Workload":
        sizes = tuple(size // self.heads * heads for size in self.block_bytes)
        return replace(self, block_bytes=sizes, heads=heads)


def _pattern(name: str, caches: int, block_bytes: int, blocks: int, pulled: int) -> Workload:
    """Returns a workload with eight heads of 128 two-byte channels, as most grouped-query models have."""
    tokens = block_bytes // (8 * 256)
    return Workload(name, (block_bytes,) * caches, blocks, pulled, tokens_per_block=tokens, heads=8)


PATTERNS = {
    "W1": _pattern("W1", 64, 32 * KIB, blocks=256, pulled=128),
    "W2": _pattern("W2", 64, 256 * KIB, blocks=32, pulled=16),
    "W3": _pattern("W3", 64, 4 * KIB, blocks=2048, pulled=256),
    "W4": _pattern("W4", 1, 128 * MIB, blocks=1, pulled=1),
    "W5": _pattern("W5", 1, 4 * KIB, blocks=1, pulled=1),
}


def segments(size: int) -> Workload:
    """Returns a 128 MiB workload in segments of exactly `size` bytes, as the vendor measures its links."""
    pulled = 128 * MIB // size
    return Workload(f"{size // KIB} KiB segments", (size,), blocks=2 * pulled, pulled=pulled, strided=True)
