"""A lookup buffer on a pipe: one request's keys, values and hidden states, found by request id and tokens."""

import hashlib
import logging
import re
from contextlib import suppress
from typing import NamedTuple

import torch

from ascend_kv.errors import CapacityError, DeadlineError, DuplicateError, KVError, LayoutError
from ascend_kv.memory.storage import require_storage
from ascend_kv.pipe.pipe import AscendPipe
from ascend_kv.pipe.vllm_bases import KVLookupBufferBase

log = logging.getLogger(__name__)

_ROUTED_ID = re.compile(r"___prefill_addr_(?P<producer>.+?)___decode_addr_")
# vLLM adds a hyphen and 8 random hex digits, which differ between engines.
_ENGINE_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")
_PARTS = "keys", "values", "hidden states", "roi"


class AscendLookupBuffer(KVLookupBufferBase):
    """vLLM's V0 lookup buffer on an AscendPipe.

    An entry's key includes its tokens, so a request id alone cannot fetch another prompt's KV.
    """

    def __init__(self, data_pipe: AscendPipe) -> None:
        self.data_pipe = data_pipe

    def insert(
        self,
        input_tokens: torch.Tensor,
        roi: torch.Tensor | None,
        key: torch.Tensor,
        value: torch.Tensor,
        hidden: torch.Tensor,
        req_id: str | None = None,
    ) -> None:
        """Sends a request's KV. If there is no room, it logs a warning, and the consumer will prefill."""
        entry = _Entry.of(input_tokens, req_id)
        try:
            for part, tensor in zip(_PARTS, (key, value, hidden, roi), strict=True):
                # A retry sends the same KV again, and the first copy will do.
                with suppress(DuplicateError):
                    self.data_pipe.backend.put(tensor, entry.key(part))
        except (CapacityError, DeadlineError) as error:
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
            *found, sent_roi = (
                self.data_pipe.backend.get(producer, entry.key(part), None) for part in _PARTS
            )
        except KVError as error:
            log.warning("the KV of request %r did not arrive: %s", req_id, error)
            return [None] * len(_PARTS)
        return [*found, roi if sent_roi is None else sent_roi]

    def close(self) -> None:
        """Does nothing, because the pipe's creator closes it."""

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

    def key(self, part: str) -> str:
        return f"{part} of {self.digest}"
