"""A lookup buffer on a pipe: one request's keys, values and hidden states, found by request id and tokens."""

import hashlib
import logging
import re
import secrets
import threading
from contextlib import suppress
from typing import NamedTuple

import torch

from ascend_kv.errors import CapacityError, DeadlineError, DuplicateError, KVError, LayoutError, LeaseError
from ascend_kv.memory.storage import require_storage
from ascend_kv.memory.tensor_meta import TensorMeta
from ascend_kv.pipe.pipe import AscendPipe
from ascend_kv.pipe.vllm_bases import KVLookupBufferBase

log = logging.getLogger(__name__)

_ROUTED_ID = re.compile(r"___prefill_addr_(?P<producer>.+?)___decode_addr_")
# vLLM adds a hyphen and 8 random hex digits, which differ between engines.
_ENGINE_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")
_PARTS = "keys", "values", "hidden states", "roi"


class AscendLookupBuffer(KVLookupBufferBase):
    """vLLM's V0 lookup buffer on an AscendPipe.

    An entry's key includes its tokens, so a request id alone cannot fetch another prompt's KV. Its parts
    travel as four keyed tensors of one batch, and are found together or not at all.
    """

    def __init__(self, data_pipe: AscendPipe) -> None:
        self.data_pipe = data_pipe
        self._inserting = threading.Lock()  # or two half entries could each wait for the other's room

    def insert(
        self,
        input_tokens: torch.Tensor,
        roi: torch.Tensor | None,
        key: torch.Tensor,
        value: torch.Tensor,
        hidden: torch.Tensor,
        req_id: str | None = None,
    ) -> None:
        """Sends a request's KV, in place of any earlier copy.

        If there is no room for all of it, it logs a warning and sends none, and the consumer will prefill.
        """
        try:
            with self._inserting:
                self._send(_Entry.of(input_tokens, req_id), (key, value, hidden, roi))
        except (CapacityError, DeadlineError, DuplicateError) as error:
            log.warning("the KV of request %r was not sent: %s", req_id, error)

    def drop_select(
        self, input_tokens: torch.Tensor | None, roi: torch.Tensor | None, req_id: str | None = None
    ) -> list[torch.Tensor | None]:
        """Receives `[key, value, hidden, roi]` as they were inserted, or returns four Nones for a miss."""
        if input_tokens is None:
            raise LayoutError("drop_select needs input_tokens: entries are found by their tokens")
        entry = _Entry.of(input_tokens, req_id)
        producer = self._producer(entry)
        try:
            try:
                *found, sent_roi = self._receive(producer, entry)
            except LeaseError:  # the newer copy is still whole
                *found, sent_roi = self._receive(producer, entry)
        except KVError as error:
            log.warning("the KV of request %r did not arrive: %s", req_id, error)
            return [None] * len(_PARTS)
        return [*found, roi if sent_roi is None else sent_roi]

    def close(self) -> None:
        """Does nothing, because the pipe's creator closes it."""

    def _send(self, entry: "_Entry", tensors: tuple[torch.Tensor | None, ...]) -> None:
        batch = secrets.token_hex(8)
        self._withdraw(entry)  # a reader may have left part of an earlier copy
        try:
            for key, tensor in zip(entry.keys, tensors, strict=True):
                self.data_pipe.backend.put(tensor, key, batch)
        except BaseException:
            with suppress(KVError):
                self._withdraw(entry)
            raise

    def _withdraw(self, entry: "_Entry") -> None:
        for key in entry.keys:
            self.data_pipe.backend.withdraw(key)

    def _receive(self, producer: int, entry: "_Entry") -> list[torch.Tensor | None]:
        """Receives the parts of one insert. Raises LeaseError if another insert replaces them meanwhile."""
        batches: set[str] = set()

        def require_one_batch(_: TensorMeta, batch: str) -> None:
            batches.add(batch)
            if len(batches) > 1:
                raise LeaseError("it was replaced while it was being received")

        return [self.data_pipe.backend.get(producer, key, require_one_batch) for key in entry.keys]

    def _producer(self, entry: "_Entry") -> int:
        if entry.producer:
            try:
                return self.data_pipe.cluster_id_at(entry.producer)
            except KVError as error:
                # vllm-ascend's own proxy puts HTTP addresses in the id, and has only one producer.
                log.info("using the default producer: %s", error)
        return self.data_pipe.cluster_id


class _Entry(NamedTuple):
    """Identifies one request's KV: a digest of its id and tokens, and the producer that its id names."""

    digest: str
    producer: str | None

    @classmethod
    def of(cls, tokens: torch.Tensor, req_id: str | None) -> "_Entry":
        request = _ENGINE_SUFFIX.sub("", req_id or "")
        routed = _ROUTED_ID.search(request)
        digest = hashlib.sha256(hashlib.sha256(request.encode(errors="replace")).digest())
        tokens = require_storage(tokens, "input_tokens")
        digest.update(tokens.cpu().to(torch.int64).contiguous().numpy().tobytes())
        return cls(digest.hexdigest(), routed["producer"] if routed else None)

    @property
    def keys(self) -> list[str]:
        return [f"{part} of {self.digest}" for part in _PARTS]
