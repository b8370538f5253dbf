"""What two processes know of each other, and say to each other, to keep an LLMDataDist link."""

from msgspec import Struct

from ascend_kv.base.net import Address
from ascend_kv.control.wire import Message
from ascend_kv.errors import ConfigError, KVError
from ascend_kv.memory.layout import Natural
from ascend_kv.transports.datadist.library import LinkError, StatusError

_MANUALS_MAX_BYTES = 50 * 10**9


class Cluster(Struct, frozen=True):
    """One process's identity and address in LLMDataDist, which calls it a cluster.

    Release 0.1.0 sends only the first four fields.
    """

    id: Natural
    address: Address
    mode: str
    description: str
    npu: str = ""  # the machine's boot id and the physical device
    uses_hixl_cs: bool | None = None
    dials_on_request: bool = False

    def shares_npu_with(self, other: "Cluster") -> bool:
        return self.description == other.description or bool(self.npu and self.npu == other.npu)


class Peer(Struct, frozen=True):
    """A cluster, and the address of one of its stores."""

    cluster: Cluster
    control: Address
    registered_bytes: Natural = 0


class Generations(Struct, frozen=True):
    """The number of memory registrations at each end of a link.

    A link reaches only memory that was registered before it was made, so a transfer compares the generations
    that it needs with the link's.
    """

    ours: int
    theirs: int

    def cover(self, needed: "Generations") -> bool:
        return self.ours >= needed.ours and self.theirs >= needed.theirs

    def reversed(self) -> "Generations":
        return Generations(self.theirs, self.ours)


class Announce(Message):
    """Tells a peer that we are about to dial it. The reply is the peer's generation."""

    kind = "Announce"
    cluster: Cluster
    generation: int
    control: Address
    to: int | None = None  # the cluster id that we take it for


class RequestLink(Message):
    """Asks a peer with a lower cluster id to dial us. Answered with Linked."""

    kind = "RequestLink"
    peer: Peer
    needed: Generations
    lost_serial: int  # of a link whose end we have dropped


class Linked(Struct):
    """The link that is up, as its dialler sees it, or the status with which it failed."""

    serial: int = 0
    bound: Generations | None = None
    failure: str | None = None


class Ping(Message):
    """Checks that an idle link's peer is alive, which LLMDataDist cannot. The reply is its cluster id."""

    kind = "Hail"


def require_same_mode(ours: Cluster, theirs: Cluster) -> None:
    if theirs.mode != ours.mode:
        raise ConfigError(
            f"datadist_mode is {theirs.mode} on {theirs.description} and {ours.mode} here. Set it alike on "
            "both: to auto if both have CANN 9.1 and driver 25.5, and otherwise to listen. With auto, "
            "local_comm_res must be alike too"
        )
    if theirs.uses_hixl_cs not in (None, ours.uses_hixl_cs):
        newer, older = (ours, theirs) if ours.uses_hixl_cs else (theirs, ours)
        raise ConfigError(
            f"hixl mode uses the 1.3 resource on {newer.description}, but not on {older.description}, and "
            "the two cannot link. Give both CANN 9.1, driver 25.5 and like local_comm_res. Or, except on "
            "Atlas A5, set datadist_mode to listen"
        )


def explain(error: StatusError, ours: Cluster, peer: Peer, registered_bytes: int) -> KVError:
    """Returns the error for a failed link or pull, with its most likely cause."""
    theirs = peer.cluster
    if not isinstance(error, LinkError):
        return error.explained(f"{ours.description} pulled from {theirs.description}")
    if theirs.shares_npu_with(ours):
        return ConfigError(
            f"the peer is on the same NPU, {theirs.description}, and LLMDataDist cannot link a device to "
            f"itself (it gave {error.name}); give each process its own, or set the transport to local on both"
        )
    causes = []
    if (most := max(registered_bytes, peer.registered_bytes)) > _MANUALS_MAX_BYTES:
        causes.append(
            f"one side has registered {most / 1e9:.0f} GB, and the manuals allow 50, so try "
            f"max_registered_bytes={_MANUALS_MAX_BYTES}"
        )
    if ours.mode == "hixl" and theirs.uses_hixl_cs is None:
        causes.append("check that both have CANN 9.0 or both 9.1, whose hixl modes cannot link")
    return error.explained(f"{ours.description} linked to {theirs.description}", *causes)
