"""Node: offer blocks of your caches, and pull other nodes' blocks into them."""

import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from os import PathLike
from typing import Any

import torch
from numpy.typing import NDArray

from ascend_kv.base import config
from ascend_kv.base.closing import Closer
from ascend_kv.base.settings import Settings
from ascend_kv.core.agent import TransferAgent
from ascend_kv.core.inline import InlineServer
from ascend_kv.core.pull import Read
from ascend_kv.core.store import RemoteStore
from ascend_kv.leases.client import LeasedBlocks
from ascend_kv.leases.server import Lease
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory.plan import Blocks, as_blocks, require_distinct, whole_blocks
from ascend_kv.memory.storage import require_storage
from ascend_kv.memory.tensors import Memory

BlockIds = Sequence[int] | NDArray[Any] | torch.Tensor

_TAKES_INLINE = b"express"  # in a store's metadata, and so fixed
_COLLECT_S = 0.5


class Node:
    """Offers blocks of its caches to other nodes, and pulls theirs. Any thread may call any method.

    `caches` are tensors with blocks on dim 0, in a list, or nested as vLLM hands them over.
    docs/configuration.md explains the other arguments; None means the default. A node that is dropped
    unclosed closes itself, once its leases and pulls have ended.
    """

    def __init__(
        self,
        caches: Iterable[Any] = (),
        *,
        transport: str = "auto",
        host: str | None = None,
        port: int = 0,
        lease_s: float | None = None,
        secret: str | bytes | None = None,
        secret_file: str | PathLike[str] | None = None,
        max_lease_s: float | None = None,
        timeout_s: float | None = None,
        threads: int | None = None,
        route: str = "auto",
        staging_bytes: int | None = None,
        port_range: tuple[int, int] | str | None = None,
        datadist_mode: str | None = None,
        link_profile: str | None = None,
        local_comm_res: str | PathLike[str] | None = None,
        rdma_traffic_class: int | None = None,
        rdma_service_level: int | None = None,
        max_registered_bytes: float | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in Settings.model_fields}
        self._settings = config.parse(Settings, given)
        memory = Memory.of_caches(list(_flatten(caches)))
        self._layout = memory.layout
        is_inline = not memory.device and self._settings.route == "auto"
        self._agent = agent = TransferAgent(
            self._settings, memory, adapter_info=_TAKES_INLINE if is_inline else b""
        )
        inline = InlineServer(agent.endpoint, agent.lease_server, memory) if is_inline else None
        self._close = Closer(partial(_close_parts, agent, inline))
        agent.endpoint.loop.every(
            _COLLECT_S, partial(_close_if_dropped, weakref.ref(self), agent, self._close)
        )

    def offer(self, blocks: BlockIds) -> Lease:
        """Leases these blocks of every cache. Send `lease.ticket` to the reader by any means."""
        return self._agent.offer([_as_blocks(blocks)])

    def pull(self, ticket: Mapping[str, Any], blocks: BlockIds) -> "Future[None]":
        """Copies the ticket's blocks into ours, in order, and releases the lease.

        The future settles only when no more bytes can land. If it fails, with a KVError, the
        destination holds nothing usable, and the ticket is good until its lease ends.
        """
        parsed = Ticket.parse(ticket, self._settings.secret_bytes)
        ours = [_as_blocks(blocks)]
        self._agent.store.require_own(ours)
        require_distinct(ours[0])

        def planner(leased: LeasedBlocks) -> list[Read]:
            source = RemoteStore.of(leased)
            return [Read(source, whole_blocks(source.metadata.layout, self._layout, leased.groups, ours))]

        return self._agent.pull(parsed, planner, lambda _: len(ours[0]))

    def close(self) -> None:
        """Revokes our leases and fails our pulls. Afterwards nothing touches the caches."""
        self._close()

    def __enter__(self) -> "Node":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close_parts(agent: TransferAgent, inline: InlineServer | None) -> None:
    agent.close()
    if inline:
        inline.close()


def _close_if_dropped(node: "weakref.ref[Node]", agent: TransferAgent, close: Closer) -> None:
    # A pull refers to its node until it has ended.
    is_in_use = node() or len(agent.lease_server)
    if not is_in_use and threading.main_thread().is_alive():  # else `close` is about to run at exit
        # Closing waits for this thread, and the interpreter's exit must wait for closing.
        threading.Thread(target=close, name="ascend_kv-close", daemon=False).start()


def _as_blocks(ids: BlockIds) -> Blocks:
    return as_blocks(require_storage(ids, "the block list") if isinstance(ids, torch.Tensor) else ids)


def _flatten(caches: Any) -> Iterator[Any]:
    if isinstance(caches, Mapping):
        caches = caches.values()
    is_array = isinstance(caches, torch.Tensor | str | bytes) or hasattr(caches, "shape")
    if is_array or not isinstance(caches, Iterable):
        yield caches
    else:
        for cache in caches:
            yield from _flatten(cache)
