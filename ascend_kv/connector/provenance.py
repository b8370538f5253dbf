"""What computed a lease's KV. P sends it with each claim, and D loads only what it would compute itself."""

import logging
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct

from ascend_kv.connector.lora import LoraDigests
from ascend_kv.connector.media import MediaHasher
from ascend_kv.errors import TicketError
from ascend_kv.vllm_support import fingerprint
from ascend_kv.vllm_support.connector_config import ANY_FINGERPRINT
from ascend_kv.vllm_support.fingerprint import Fingerprint
from ascend_kv.vllm_support.weight_version import SchedulerVersion

log = logging.getLogger(__name__)

_DIFFERENCES_SHOWN = 5


class Provenance(Struct, frozen=True):
    """The engine, the LoRA adapter and the media behind one request's KV."""

    fingerprint: Fingerprint
    compatible: tuple[str, ...] = ()  # digests of the fingerprints that its operator has declared equal
    lora: str | None = None  # the adapter's digest, if it is known
    media: str | None = None  # see `MediaHasher.quick`


class ProvenanceTracker:
    """Knows what computes each request's KV on this engine. Call it on the scheduler's thread."""

    def __init__(
        self, started_with: Fingerprint, compatible: Sequence[str], loras: LoraDigests, media: MediaHasher
    ) -> None:
        self.weights = SchedulerVersion()
        self.loras = loras
        self.media = media
        self._fingerprint = started_with
        self._compatible = tuple(compatible)
        self._lora_at_arrival: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()
        log.info("this engine's fingerprint is %s", fingerprint.digest(started_with))

    def on_new_request(self, request: Any) -> str | None:
        """Notes the request's adapter. Returns a salt for its block hashes, if they need one."""
        if not (lora := request.lora_request):
            return None
        salt = self.loras.refresh(lora)
        self._lora_at_arrival[request] = self.loras.digest(lora)
        return salt

    def of(self, request: Any) -> Provenance:
        """Raises TicketError if the request's adapter has been replaced since it arrived."""
        digest = None
        if lora := request.lora_request:
            digest = self.loras.digest(lora)
            if digest != self._lora_at_arrival.get(request):
                raise TicketError(f"LoRA {lora.lora_name!r} was replaced while the request was under way")
        pushed = self.weights.version.digest
        current = self._fingerprint | {fingerprint.WEIGHTS: pushed} if pushed else self._fingerprint
        return Provenance(current, self._compatible, digest, self.media.quick(request.mm_features))

    def mismatch(self, theirs: Provenance, request: Any) -> TicketError | None:
        """The error that names what differs, or None if P's engine and adapter are like ours."""
        try:
            ours = self.of(request)
        except TicketError as error:
            return error
        if theirs.lora and ours.lora and theirs.lora != ours.lora:
            return TicketError(f"LoRA {request.lora_request.lora_name!r} has other content on the peer")
        if theirs.fingerprint == ours.fingerprint or not (
            differences := fingerprint.differences(theirs.fingerprint, ours.fingerprint)
        ):
            return None
        there, here = fingerprint.digest(theirs.fingerprint), fingerprint.digest(ours.fingerprint)
        if {there, ANY_FINGERPRINT} & set(ours.compatible) or {here, ANY_FINGERPRINT} & set(
            theirs.compatible
        ):
            return None
        more = len(differences) - _DIFFERENCES_SHOWN
        shown = "; ".join(differences[:_DIFFERENCES_SHOWN]) + (f"; {more} more" if more > 0 else "")
        return TicketError(
            f"the engines differ in {shown}. The peer's fingerprint is {there} and ours {here}: "
            "see compatible_fingerprints"
        )
