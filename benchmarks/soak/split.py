"""TransferAgents in vLLM's shape: the lease server is apart from its stores, and a claim from its reads."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ascend_kv import KVError
from ascend_kv.base.executor import settle
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Caller, Endpoint
from ascend_kv.control.wire import Message
from ascend_kv.core.agent import TransferAgent
from ascend_kv.core.pull import Read
from ascend_kv.core.store import RemoteStore
from ascend_kv.leases.client import ActiveClaim, LeaseClient, LeasedBlocks
from ascend_kv.leases.server import Lease, LeaseServer
from ascend_kv.leases.ticket import Ticket
from ascend_kv.memory.plan import Blocks, Copy, as_blocks
from ascend_kv.memory.tensors import Memory


class Open(Message):
    """Asks the scheduler for a lease on these blocks. Answered with its ticket."""

    kind = "soak.Open"
    blocks: list[int]


class Revoke(Message):
    """Asks the scheduler to end a lease."""

    kind = "soak.Revoke"
    id: str


class Scheduler:
    """A lease server, for a process of its own."""

    def __init__(self, settings: Settings, stores: int) -> None:
        self._endpoint = Endpoint(settings)
        self._server = LeaseServer(self._endpoint, stores)
        self._live: dict[str, Lease] = {}
        self._endpoint.server.handle(Open, self._open)
        self._endpoint.server.handle(Revoke, self._revoke)

    def _open(self, request: Open) -> dict[str, Any]:
        lease = self._server.offer([as_blocks(request.blocks)], on_end=self._forget)
        self._live[lease.ticket["id"]] = lease
        return lease.ticket

    def _revoke(self, request: Revoke) -> None:
        if lease := self._live.get(request.id):
            lease.revoke()

    def _forget(self, transfer_id: str, _: object) -> None:
        del self._live[transfer_id]


class Workers:
    """An agent for each cache, which serves it as one store of every lease."""

    def __init__(self, caches: Sequence[torch.Tensor], settings: Settings) -> None:
        self._secret = settings.secret_bytes
        self.agents = [TransferAgent(settings, Memory.of_caches([cache])) for cache in caches]

    def serve(self, ticket: Mapping[str, Any], blocks: Sequence[int], on_end: Callable[[], object]) -> None:
        """`on_end` runs once for each store."""
        for rank, agent in enumerate(self.agents):
            agent.serve(Ticket.parse(ticket, self._secret), rank, [as_blocks(blocks)], on_end)

    def close(self) -> None:
        for agent in self.agents:
            agent.close()


class SplitOwner(Workers):
    """Offers blocks as a Node does, under leases that a Scheduler keeps."""

    def __init__(self, caches: Sequence[torch.Tensor], settings: Settings, scheduler: Address) -> None:
        super().__init__(caches, settings)
        self._ask = partial(self.agents[0].endpoint.call, scheduler)

    def offer(self, blocks: list[int]) -> Lease:
        ticket, ended = self._ask(Open(blocks), Ticket).result(), threading.Event()
        serving = list(self.agents)

        def revoke() -> None:
            while not ended.is_set():
                with suppress(KVError):
                    self._ask(Revoke(ticket.id)).result()
                ended.wait(0.1)

        def store_ended() -> None:
            serving.pop()
            if not serving:
                ended.set()

        self.serve(ticket.as_dict(), blocks, store_ended)
        return Lease(ticket, revoke, ended.wait)


class SplitReader:
    """Pulls as a Node does, but claims outside its agent, and fills each cache from another store."""

    def __init__(self, caches: Sequence[torch.Tensor], settings: Settings) -> None:
        self._secret = settings.secret_bytes
        self._caller = Caller(settings)
        self.lease_client = LeaseClient(self._caller)
        self.agent = TransferAgent(settings, Memory.of_caches(caches))

    def pull(self, ticket: Mapping[str, Any], blocks: Sequence[int]) -> "Future[None]":
        pull: Future[None] = Future()
        pull.set_running_or_notify_cancel()

        def finish(claim: ActiveClaim, load: "Future[None]") -> None:
            self.lease_client.release(*claim.hold)  # as in vLLM, nobody waits for its answer
            settle(pull, load.result)

        def load(claim: "Future[ActiveClaim]") -> None:
            if error := claim.exception():
                pull.set_exception(error)
                return
            loading = self.agent.load(claim.result().leased, partial(_plan, as_blocks(blocks)))
            loading.add_done_callback(partial(finish, claim.result()))

        self.lease_client.claim(Ticket.parse(ticket, self._secret)).add_done_callback(load)
        return pull

    def close(self) -> None:
        self._caller.close()
        self.agent.close()


def _plan(blocks: Blocks, leased: LeasedBlocks) -> list[Read]:
    sources = [RemoteStore.of(leased, rank) for rank in range(len(leased.stores))]
    return [
        Read(source, [Copy(0, rank, leased.groups[0], blocks, source.metadata.layout[0].form.size)])
        for rank, source in enumerate(sources)
    ]
