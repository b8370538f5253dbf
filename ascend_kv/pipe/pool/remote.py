"""A producer's rows, as a consumer reads them."""

import threading

import torch

from ascend_kv.base.net import Address
from ascend_kv.memory.tensor_meta import TensorMeta
from ascend_kv.pipe import clusters
from ascend_kv.pipe.pool.rows import MISSING, SMALL_ROW, Header
from ascend_kv.transports.datadist.library import LINK_LOST, StatusError
from ascend_kv.transports.datadist.pool import Pool


class RemoteRows:
    """Pulls the rows of the producer at one device IP. Methods raise StatusError."""

    def __init__(self, pool: Pool, at: Address) -> None:
        self._pool = pool
        self._at = at
        self.links_lost = 0  # a restart always costs the link
        self.same_link = threading.RLock()  # while it is held, no other thread can lose or remake the link

    def pull(
        self, name: str, meta: TensorMeta = SMALL_ROW, *, keep: bool = True, consume: bool = True
    ) -> torch.Tensor:
        with self.same_link:
            try:
                return self._pool.pull(
                    clusters.producer_id(self._at), self._at, name, meta, keep=keep, consume=consume
                )
            except StatusError as error:
                self.links_lost += error.name in LINK_LOST
                raise

    def has(self, name: str) -> bool:
        return self._probe(name, consume=False)

    def discard(self, name: str) -> None:
        """Consumes a small row, if it is there."""
        self._probe(name, consume=True)

    def take_header(self, name: str) -> Header:
        return Header.from_row(self.pull(f"header {name}"), name)

    def take_data(self, header: Header) -> torch.Tensor:
        """Pulls a tensor's bytes, which count only if `take_seal` then succeeds."""
        meta = header.meta
        return self.pull(f"data {header.nonce}", meta) if meta.size else self._pool.device.empty(0)

    def take_seal(self, header: Header) -> None:
        self.pull(f"seal {header.nonce}", keep=False)

    def _probe(self, name: str, *, consume: bool) -> bool:
        try:
            self.pull(name, keep=False, consume=consume)
        except StatusError as error:
            if error.name != MISSING:
                raise
            return False
        return True
