"""What a scheduler tells its workers, and what they report back. vLLM carries both with its steps."""

from collections.abc import Sequence
from typing import NamedTuple

from ascend_kv import errors
from ascend_kv.base.net import Address
from ascend_kv.control import wire
from ascend_kv.errors import KVError
from ascend_kv.leases.client import LeasedBlocks
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory.plan import Groups
from ascend_kv.transports.base import StoreMetadata
from ascend_kv.vllm_support.weight_version import Version


class ServeTask(NamedTuple):
    """Tells P's workers to serve the blocks of a new lease."""

    request_id: str
    ticket: Ticket
    tables: Groups


class LoadTask(NamedTuple):
    """Tells D's workers to load a lease that their scheduler has claimed."""

    request_id: str
    leased: LeasedBlocks
    tables: Groups  # with null blocks wherever nothing may be written
    weights: Version = Version()  # under which the scheduler accepted the KV
    is_borrow: bool = False  # so a failure is never the request's


class LoadReport(NamedTuple):
    """How one worker's part of a load went."""

    request_id: str
    failure: str | None = None  # its cause
    size: int = 0
    queue_s: float = 0
    link_s: float = 0
    copy_s: float = 0


def addresses_of(stores: Sequence[bytes]) -> list[Address]:
    """Where the workers with these stores take their scheduler's requests."""
    return [wire.decode(store, StoreMetadata).address for store in stores]


def cause_of(error: BaseException) -> str:
    """The metric label of an error: "lease" for a LeaseError, and so on."""
    return _label(type(error)) if isinstance(error, KVError) else "internal"


def known_causes() -> list[str]:
    """What `cause_of` can return."""
    kinds = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, KVError)]
    return ["internal", *(_label(kind) for kind in kinds if kind is not KVError)]


def _label(kind: type[KVError]) -> str:
    return kind.__name__.removesuffix("Error").lower()
