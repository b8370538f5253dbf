"""What engines tell each other."""

from msgspec import Struct


class Layout(Struct, frozen=True):
    """All that the engine knows of a cache: dense tensors of `rows` rows or blocks, `stride` bytes each."""

    tensors: int
    rows: int
    stride: int
    dtype: str

    @property
    def tensor_bytes(self) -> int:
        return self.rows * self.stride


class Key(Struct, frozen=True):
    """The name of a pool row on its owner."""

    id: int
    model_id: int
    is_prefix: bool


class RowId(Struct, frozen=True):
    cache_id: int
    index: int


class CacheEntry(Struct, frozen=True):
    """One line of the table of registered caches."""

    cache_id: int
    layout: Layout
    remote_accessible: bool


class Identity(Struct, frozen=True):
    cluster_id: int
    mode: str
    endpoint: str  # a socket name that no other engine ever has, so a restarted peer is not the old one


class Connect(Struct, tag=True):
    client: Identity
    client_ip: str
    token: str  # names the link at both ends
    already_linked: bool


class Disconnect(Struct, tag=True):
    cluster_id: int
    token: str | None


class Ping(Struct, tag=True):
    token: str


class GetTable(Struct, tag=True):
    token: str


class ReadBlocks(Struct, tag=True):
    token: str
    cache_id: int
    tensors: list[int]
    extents: list[tuple[int, int]]  # offset and size, the same in each tensor


class ReadRow(Struct, tag=True):
    token: str
    row: RowId | None
    key: Key | None
    tensors: list[int] | None
    tensor_count: int
    offset: int
    size: int
    consume: bool
    expected_dtype: str | None  # set when the reader means to take the whole row


Request = Connect | Disconnect | Ping | GetTable | ReadBlocks | ReadRow
