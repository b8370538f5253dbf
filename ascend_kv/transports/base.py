"""The interface between a store and a transport, and the metadata that a store gives its readers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, NamedTuple, Protocol, runtime_checkable

from msgspec import Meta, Struct, field

from ascend_kv.base.net import Address
from ascend_kv.control.endpoint import Endpoint
from ascend_kv.memory import _native, npu
from ascend_kv.memory.layout import Layout, Region
from ascend_kv.memory.plan import Blocks, Plan
from ascend_kv.memory.tensors import Memory


class StoreMetadata(Struct, frozen=True):
    """A store's address, layout and transports: all that a reader needs to reach it."""

    boot: str
    address: Address
    layout: Layout
    arena: Region  # where it packs; plans call it region number len(layout)
    slot_bytes: Annotated[int, Meta(ge=1 << 16)]  # a page at least
    connection_info: dict[str, bytes] = field(name="contacts")  # by transport name
    adapter_info: bytes = field(default=b"", name="about")  # such as the connector's WorkerLayout


class Link(Protocol):
    """A transport's connection to one remote store."""

    name: str

    def connect(self) -> None:
        """Does now whatever would make the first read slow. It raises as `read` does."""

    def why_not_direct(self, plan: Plan, into: Memory) -> str | None:
        """Why the plan cannot go directly between the caches, if it cannot."""

    def prefers_packed(self, plan: Plan, slot_bytes: int) -> bool:
        """Whether the packed route would be quicker than the direct one."""

    def read(self, key: bytes, plan: Plan, into: Memory) -> None:
        """Carries out the plan. It returns or raises only once no more bytes can land, and is thread-safe.

        It raises PeerError for a lost peer, DeadlineError after `timeout_s` without progress, and
        ClosedError once interrupted.
        """


class Transport(Protocol):
    """Serves one store's memory, and links it to other stores."""

    connection_info: dict[str, bytes]
    """What a peer needs to connect, under the transport's name. It goes into the store's metadata."""

    def __init__(self, endpoint: Endpoint, caches: Memory, arena: Memory) -> None:
        """Starts serving. `arena` is the staging arena, which peers read on the packed route."""

    @staticmethod
    def buffer_device(preferred: npu.Device | None) -> npu.Device | None:
        """The device for buffers that this transport moves: `preferred` if it can, or None for the host."""

    def grant_access(self, key: bytes, blocks_by_group: Mapping[int, Blocks]) -> None:
        """Lets whoever shows `key` read these blocks. The arena's group comes after those of the caches."""

    def revoke_access(self, key: bytes) -> None:
        """Undoes `grant_access`, and stops the reads under way if it can.

        The key may be unknown or already revoked. It runs on the control thread, so it must not block.
        """

    def link(self, metadata: StoreMetadata) -> Link:
        """Connects to a store, or returns the connection that exists.

        Raises ConfigError if the store's `connection_info` lacks this transport.
        """

    def interrupt(self) -> None:
        """Makes our reads, present and future, end soon."""

    def close(self) -> None:
        """Lets go of all memory. Call it once our reads have ended."""


class Claimant(NamedTuple):
    """Who claims a lease at its store, and how many blocks they expect it to have."""

    holder: str
    name: str
    blocks: int


class Transfer(Protocol):
    """A read together with its check, and perhaps its claim."""

    size: int
    began_at: float
    has_read: bool  # all bytes have landed, whatever the check then said
    settled: _native.Semaphore  # posted when the task that it gave a head start has left the GIL

    def finish(self) -> None:
        """Runs it, unless the pulls' executor has. Raises unless the store has confirmed the lease."""


class TwoSidedLink(Link, Protocol):
    """A link to a store that takes part in each read. Stores of release 0.1.0 do neither of these things."""

    confirms: bool
    takes_orders: bool

    def prepare(
        self,
        key: bytes,
        receipt: bytes,
        parts: Sequence[Plan],
        is_packed: bool,
        into: _native.Regions,
        claimant: Claimant | None,
        /,
    ) -> Transfer:
        """`parts` are chunks to order, or else one plan. With a claimant, its block ids are positions."""

    def order(self, key: bytes, chunks: Sequence[Plan], /) -> _native.PackedRead:
        """Asks the store to gather these chunks and send them."""


@runtime_checkable
class TwoSidedTransport(Transport, Protocol):
    """A transport whose server takes part in each read, and so can check leases and send packed chunks."""

    def listen(self, on_release: Callable[[], object], on_order: Callable[[_native.Order], object]) -> None:
        """Has the control thread call these, when a claim has been released and when an order has come."""

    def grant_access(
        self,
        key: bytes,
        blocks_by_group: Mapping[int, Blocks],
        receipt: bytes | None = None,
        leases: _native.LeaseTable | None = None,
        lease_id: str = "",
    ) -> None:
        """With a receipt, it confirms reads until access is revoked. With a table, it takes one claim."""

    def link(self, metadata: StoreMetadata) -> TwoSidedLink: ...

    def find_link(self, boot: str) -> TwoSidedLink | None:
        """Returns the link to that store if there is one. It never blocks."""
