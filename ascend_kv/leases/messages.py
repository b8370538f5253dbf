"""What readers and stores say to a book. Each request is safe to repeat."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct, field

from ascend_kv.control.wire import Message
from ascend_kv.errors import ProtocolError
from ascend_kv.leases.ticket import Id
from ascend_kv.memory.plan import Blocks

MAX_LISTED = 4096


class LeaseMessage(Message):
    boot: Id
    id: Id


class Claim(LeaseMessage):
    """Answered with Granted, once the lease is no longer pending."""

    kind = "Claim"
    holder: Id
    digest: bytes = field(default=b"", name="binding")
    reader: Annotated[str, Meta(max_length=300)] = ""  # what operators know the claimant by


class Take(Claim):
    """Claims a Node's lease of `count` blocks and releases it. Answered with their bytes."""

    kind = "Take"
    count: int = 0


class Granted(Struct):
    term_s: Annotated[float, Meta(gt=0, le=1e6)]
    groups: list[bytes]
    stores: list[bytes] = field(name="cards")  # by store rank


class Renew(Message):
    """Answered with the holders that no longer hold."""

    kind = "Renew"
    boot: Id
    holds: list[tuple[Id, Id]]  # transfer id and holder


class Confirm(LeaseMessage):
    """Fails unless the lease still holds."""

    kind = "Confirm"


class Release(LeaseMessage):
    """Confirms, then lets go for good."""

    kind = "Release"
    holder: Id


class Abandon(LeaseMessage):
    """Confirms, then lets go without spending the ticket."""

    kind = "Abandon"
    holder: Id


class Discard(LeaseMessage):
    """Ends the lease if nobody holds it."""

    kind = "Discard"


class Ready(LeaseMessage):
    """A store knows the blocks, and its writes to them have landed."""

    kind = "Ready"
    rank: int
    metadata: bytes = field(name="card")


class AwaitEnd(LeaseMessage):
    """Answered with whether the lease has ended."""

    kind = "AwaitEnd"


class ListLeases(Message):
    """Answered with a LeaseState for each of the oldest MAX_SURVEYED leases."""

    kind = "Survey"


class HolderState(Struct):
    name: str
    held_s: float


class LeaseState(Struct):
    label: str  # tells leases apart without giving their tickets away
    state: Literal["pending", "unclaimed", "claimed"]
    age_s: float
    left_s: float  # unless it is renewed
    blocks: int
    holders: list[HolderState]


class ListReaders(Message):
    """Answered with a Reader for each process that has claimed a lease, the latest last."""

    kind = "ListReaders"


class Reader(Struct):
    name: str
    claims: int
    idle_s: float


def blocks_from(data: bytes) -> Blocks:
    if len(data) % 8:
        raise ProtocolError(f"a block list of {len(data)} bytes is not whole")
    return np.frombuffer(data, np.int64)
