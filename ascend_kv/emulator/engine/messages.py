"""The messages that emulated engines exchange."""

from msgspec import Struct


class Layout(Struct, frozen=True):
    """A cache's shape: `tensors` dense tensors, each with `rows` rows or blocks of `stride` bytes."""

    tensors: int
    rows: int
    stride: int
    dtype: str

    @property
    def tensor_bytes(self) -> int:
        return self.rows * self.stride


class Key(Struct, frozen=True):
    """The request id or prefix id under which a pool row can be pulled."""

    id: int
    model_id: int
    is_prefix: bool


class RowId(Struct, frozen=True):
    """A pool row, identified by its cache and its batch index."""

    cache_id: int
    index: int


class CacheEntry(Struct, frozen=True):
    """One entry in an engine's table of registered caches."""

    cache_id: int
    layout: Layout
    remote_accessible: bool


class Identity(Struct, frozen=True):
    """An engine's cluster id, mode and private socket name."""

    cluster_id: int
    mode: str
    endpoint: str  # a socket name that no other engine ever has, so a restarted peer is not the old one
    host: str = ""  # the IP at which it listens
    device: int = -1  # the physical number
    uses_hixl_cs: bool = False
    registered_bytes: int = 0


class Connect(Struct, tag=True):
    """A request to make a link. The answer is the listener's `Identity`."""

    client: Identity
    client_ip: str
    token: str  # names the link at both ends
    already_linked: bool
    timeout_s: float = 0


class GetTableAddress(Struct, tag=True):
    """The second step of a hixl link, on a connection of its own."""


class Disconnect(Struct, tag=True):
    """A request to drop the peer's end of a link."""

    cluster_id: int
    token: str | None


class Ping(Struct, tag=True):
    """A request that checks that the peer still has the link."""

    token: str


class GetTable(Struct, tag=True):
    """A request for the peer's registered caches, by model id."""

    token: str


class ReadBlocks(Struct, tag=True):
    """A request for byte ranges of a registered cache (v2)."""

    token: str
    cache_id: int
    tensors: list[int]
    extents: list[tuple[int, int]]  # offset and size, the same in each tensor


class ReadRow(Struct, tag=True):
    """A request for a row of a pool cache, by its key or its `RowId` (v1)."""

    token: str
    row: RowId | None
    key: Key | None
    tensors: list[int] | None
    tensor_count: int
    offset: int
    size: int
    consume: bool
    expected_dtype: str | None  # set when the reader means to take the whole row


Request = Connect | GetTableAddress | Disconnect | Ping | GetTable | ReadBlocks | ReadRow
