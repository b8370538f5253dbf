"""The data path in csrc/. Calls that move bytes or wait release the GIL."""

from collections.abc import Mapping, Sequence

from ascend_kv.memory.plan import Blocks, Plan

class Regions:
    """The addresses and shapes of a store's caches, converted once for native calls."""

    def __init__(self, rows: Sequence[tuple[int, int, int, int]], /) -> None:
        """Each row holds a region's address, block count, bytes per block and stride between blocks."""

class SharedMemory:
    """A buffer that readers on this host can map read-only."""

    def __init__(self, size: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Allocation:
    """A buffer over the bytes of a torch storage, which keeps them allocated."""

    @staticmethod
    def of(storage: int, address: int, size: int, /) -> Allocation | None:
        """`storage` is the storage's `_cdata`. Returns None if this torch cannot share an allocation."""
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Server:
    """Serves leased blocks on the listening sockets, from native threads."""

    def __init__(
        self, regions: Regions, groups: Sequence[int], listeners: Sequence[int], stall_s: float, /
    ) -> None: ...
    def grant_access(self, key: bytes, blocks_by_group: Mapping[int, Blocks], /) -> None: ...
    def revoke_access(self, key: bytes, /) -> None: ...
    def drop_idle(self) -> None: ...
    def close(self) -> None: ...

class Link:
    """Reads from one Server over pooled connections."""

    def __init__(
        self, host: str, port: int, remote: Regions, threads: int, stall_s: float, on_this_host: bool, /
    ) -> None:
        """With port 0, `host` names an abstract Unix socket."""
    def read(self, key: bytes, plan: Plan, into: Regions, /) -> None: ...
    def alive(self) -> bool: ...
    def drop_idle(self) -> None: ...
    def close(self) -> None: ...

def read_mapped(source: int, target: int, size: int, /) -> bool: ...
def measure(plan: Plan, source: Regions, destination: Regions, /) -> int:
    """Returns the size of a plan in bytes. Raises BlockError if either side is out of bounds."""

def copy(plan: Plan, source: Regions, destination: Regions, threads: int, /) -> None: ...
