"""What P tells D in `kv_transfer_params`, and what ties it to one prompt."""

import hashlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import torch
from msgspec import Meta, Struct

from ascend_kv.control import wire
from ascend_kv.control.wire import Message
from ascend_kv.discovery import lenders
from ascend_kv.errors import TicketError
from ascend_kv.leases.ticket import Id, Ticket

_SAMPLE = re.compile(r"\A\d+_")
_COMPLETION = re.compile(r"cmpl-(.*)-(\d{1,7})(?:-[0-9a-f]{8})?", re.DOTALL)


class PromptInfo(Struct, frozen=True, omit_defaults=True, rename=lambda name: f"remote_{name}"):
    """What a lease's KV was computed from. The digest covers all but `batch`, so a wrong value is a miss."""

    num_tokens: Annotated[int, Meta(gt=0, lt=1 << 32)]
    media: Id | None = None  # see `media.label`
    batch: Id | None = None  # under which P finds the leases of a completion's other prompts
    weight_version: str | None = None


class TransferParams(NamedTuple):
    """Our part of `kv_transfer_params`."""

    ticket: Ticket
    prompt: PromptInfo

    @classmethod
    def parse(cls, params: Mapping[str, Any], secret: bytes) -> "TransferParams":
        # A router may know P by a better address than P does. A signed ticket cannot be redirected.
        moved = {name: value for name in ("host", "port") if (value := params.get(f"remote_{name}"))}
        ticket = Ticket.parse(params if secret else {**params, **moved}, secret)
        try:
            return cls(ticket, msgspec.convert(params, PromptInfo, strict=False))
        except (msgspec.ValidationError, UnicodeError) as error:
            raise TicketError(f"malformed ticket: {error}") from None

    def as_params(self, request: Any, engine_id: str) -> dict[str, Any]:
        """Makes the answer's `kv_transfer_params`. The ticket lies at the top, for `ascend_kv.release`."""
        ours = {lenders.KEY, *Ticket.__struct_fields__, *PromptInfo.__struct_encode_fields__}
        given = params_of(request).items()
        return {
            **{key: value for key, value in given if value is not None and key not in ours},
            **self.ticket.as_dict(),
            **msgspec.to_builtins(self.prompt),
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_request_id": request.request_id,
            "remote_engine_id": engine_id,
            "remote_host": self.ticket.host,
            "remote_port": self.ticket.port,
        }


class FindPrompt(Message):
    """Asks P for the TransferParams of a later prompt in a list, since vLLM returns only the first's."""

    kind = "FindPrompt"
    batch: Id
    index: int


def params_of(request: Any) -> Mapping[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, Mapping) else {}


def is_for_remote_decode(request: Any) -> bool:
    return bool(params_of(request).get("do_remote_decode"))


def ran_to_its_end(request: Any) -> bool:
    """Whether a finished request was neither aborted nor failed."""
    return request.status.name in ("FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED")


def skips_prefill(request: Any) -> bool:
    """Whether a router chose to send the request straight to D."""
    return bool(params_of(request).get("skip_prefill"))


def is_for_local_decode(request: Any) -> bool:
    return bool(params_of(request).get("do_remote_prefill")) or skips_prefill(request)


def parent_id(request_id: str) -> str:
    """Strips the number that vLLM puts before the request id of each sample when `n` is above 1."""
    return _SAMPLE.sub("", request_id)


def place_in_batch(request_id: str) -> tuple[str, int]:
    """The completion that a request is part of, if any, and the number of its prompt."""
    match = _COMPLETION.fullmatch(parent_id(request_id))
    return (match[1], int(match[2])) if match else ("", 0)


def completion_of(request_id: str) -> str:
    """What the requests that share one HTTP answer have in common."""
    return place_in_batch(request_id)[0] or parent_id(request_id)


def prompt_digest(request: Any, prompt: PromptInfo) -> bytes:
    """A digest of the prompt, which a claim must equal. `Provenance` has the rest that KV depends on."""
    count = prompt.num_tokens
    lora = request.lora_request and request.lora_request.lora_name
    tokens = (request.prompt_token_ids or [])[:count]
    digest = hashlib.sha256(
        wire.encode((count, tokens, lora, request.cache_salt, prompt.media, prompt.weight_version))
    )
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds[:count].cpu().contiguous().view(torch.uint8).numpy())
    return digest.digest()
