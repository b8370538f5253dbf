"""Links D's workers to each P that the proxy names, before a request needs the link.

The proxy's replies to D's heartbeats name the Ps. D's scheduler asks each new one for its stores, and sends
those to its own workers. vLLM's steps cannot carry them, because an idle engine takes none.
"""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings
from ascend_kv.connector.metadata import addresses_of
from ascend_kv.control.endpoint import Caller
from ascend_kv.control.wire import Message
from ascend_kv.discovery.registration import ListStores, Prefiller

log = logging.getLogger(__name__)

_PEERS_KEPT = 8192


class LinkTo(Message):
    """Asks a worker to link to those of a P's stores that it would read."""

    kind = "LinkTo"
    stores: list[bytes]


class Prelinker:
    """Tells D's workers of each new P, once."""

    def __init__(self, settings: Settings, own_lease_server: Address | None) -> None:
        self._own = str(own_lease_server)
        self._workers: list[Address] = []
        self._known: OrderedDict[Prefiller, None] = OrderedDict()  # only the caller's loop uses it
        self._caller = Caller(settings)

    def set_workers(self, stores: Sequence[bytes]) -> None:
        self._workers = addresses_of(stores)

    def on_prefillers(self, prefillers: Sequence[Prefiller]) -> None:
        """Takes some of the fleet's Ps. Any thread may call it, and it never blocks."""
        for prefiller in prefillers if self._workers else ():
            self._caller.loop.post(self._ask, prefiller)

    def close(self) -> None:
        self._caller.close()

    def _ask(self, prefiller: Prefiller) -> None:
        if prefiller in self._known or prefiller.lease_server == self._own:
            return
        self._known[prefiller] = None
        if len(self._known) > _PEERS_KEPT:
            self._known.popitem(last=False)
        answer = self._caller.call(Address.parse(prefiller.lease_server), ListStores(), list[bytes])
        answer.add_done_callback(partial(self._tell_workers, prefiller))

    def _tell_workers(self, prefiller: Prefiller, answer: "Future[list[bytes]]") -> None:
        if answer.exception() or not answer.result():
            log.debug("%s lists no stores yet: %s", prefiller.lease_server, answer.exception())
            self._known.pop(prefiller, None)  # the proxy will name it again
            return
        for worker in self._workers:
            self._caller.call(worker, LinkTo(answer.result()))
