"""The requests that a lease server takes, and its answers. Each request is safe to repeat."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct, field

from ascend_kv.control.wire import Message
from ascend_kv.errors import ProtocolError
from ascend_kv.leases.ticket import Id
from ascend_kv.memory.plan import Blocks

MAX_LISTED = 4096

ReaderName = Annotated[str, Meta(max_length=300)]
"""What operators know a claimant by."""


class LeaseMessage(Message):
    """The base of requests about one lease."""

    boot: Id
    id: Id


class Claim(LeaseMessage):
    """Makes the sender a holder of the lease. Answered with Granted, once the lease is no longer pending."""

    kind = "Claim"
    holder: Id
    digest: bytes = field(default=b"", name="binding")
    reader: ReaderName = ""
    checks_provenance: bool = False
    has_stores: str = ""  # the label of the stores' metadata that the sender has from an earlier claim


class Take(Claim):
    """Claims a Node's lease of `count` blocks and releases it. Answered with their bytes."""

    kind = "Take"
    count: int = 0


class Granted(Struct):
    """The answer to a Claim: the term, the leased block ids by group, and each store's metadata."""

    term_s: Annotated[float, Meta(gt=0, le=1e6)]
    groups: list[bytes]
    stores: list[bytes] = field(name="cards")  # by store rank; empty if the sender has them
    provenance: bytes = b""  # what the owner says of how the blocks were computed
    stores_label: Annotated[str, Meta(max_length=32)] = ""


class Renew(Message):
    """Extends the sender's claims. Answered with the holders whose claims have ended."""

    kind = "Renew"
    boot: Id
    holds: list[tuple[Id, Id]]  # transfer id and holder
    # Likewise, but these become holders if they are not. It takes no lease that has a digest.
    claims: list[tuple[Id, Id]] = field(default_factory=list)
    reader: ReaderName = ""


class Confirm(LeaseMessage):
    """Fails unless the lease still holds."""

    kind = "Confirm"


class Release(LeaseMessage):
    """Confirms the lease, and ends the sender's claim. The ticket is then spent."""

    kind = "Release"
    holder: Id


class Abandon(LeaseMessage):
    """Confirms the lease, and ends the sender's claim without spending the ticket."""

    kind = "Abandon"
    holder: Id


class Discard(LeaseMessage):
    """Ends the lease if nobody holds it."""

    kind = "Discard"


class Ready(LeaseMessage):
    """Says that a store serves the lease's blocks, and that its writes to them have landed."""

    kind = "Ready"
    rank: int
    metadata: bytes = field(name="card")


class AwaitEnd(LeaseMessage):
    """Waits for the lease to end. Answered with whether it has."""

    kind = "AwaitEnd"


class ListLeases(Message):
    """Asks for a LeaseState for each of the oldest MAX_LISTED leases."""

    kind = "Survey"


class HolderState(Struct):
    """One holder of a lease, as operators see it."""

    name: str
    held_s: float


class LeaseState(Struct):
    """One lease, as operators see it."""

    label: str  # tells leases apart without giving their tickets away
    state: Literal["pending", "unclaimed", "claimed"]
    age_s: float
    left_s: float  # unless it is renewed
    blocks: int
    holders: list[HolderState]


class ListReaders(Message):
    """Asks for a Reader for each process that has claimed a lease, the latest last."""

    kind = "ListReaders"


class Reader(Struct):
    """A process that has claimed leases, as operators see it."""

    name: str
    claims: int
    idle_s: float


def blocks_from(data: bytes) -> Blocks:
    if len(data) % 8:
        raise ProtocolError(f"a block list of {len(data)} bytes is not whole")
    return np.frombuffer(data, np.int64)
