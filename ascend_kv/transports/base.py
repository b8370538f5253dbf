"""What a store asks of a transport, and what it tells its readers."""

from collections.abc import Mapping
from typing import Annotated, Protocol

from msgspec import Meta, Struct, field

from ascend_kv.base.net import Address
from ascend_kv.memory.layout import Layout, Region
from ascend_kv.memory.plan import Blocks, Plan
from ascend_kv.memory.tensors import Memory


class StoreMetadata(Struct, frozen=True):
    """How to read from one store."""

    boot: str
    address: Address
    layout: Layout
    arena: Region  # where it packs; plans call it region number len(layout)
    slot_bytes: Annotated[int, Meta(ge=1 << 16)]  # a page at least
    connection_info: dict[str, bytes] = field(name="contacts")  # by transport name
    adapter_info: bytes = field(default=b"", name="about")  # such as the connector's WorkerLayout


class Link(Protocol):
    """One store's way to another."""

    name: str

    def why_not_direct(self, plan: Plan, into: Memory) -> str | None:
        """Why the plan cannot go directly between the caches, if it cannot."""

    def prefers_packed(self, plan: Plan, slot_bytes: int) -> bool: ...

    def read(self, key: bytes, plan: Plan, into: Memory) -> None:
        """Returns or raises only once no more bytes can land. Many threads may call it at once."""


class Transport(Protocol):
    connection_info: dict[str, bytes]

    def grant_access(self, key: bytes, blocks_by_group: Mapping[int, Blocks]) -> None:
        """Lets whoever shows `key` read these blocks."""

    def revoke_access(self, key: bytes) -> None: ...

    def link(self, metadata: StoreMetadata) -> Link: ...

    def interrupt(self) -> None:
        """Makes our reads, present and future, end soon."""

    def close(self) -> None:
        """Once our reads have ended. Afterwards the transport touches no memory."""
