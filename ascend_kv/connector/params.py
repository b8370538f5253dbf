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
from ascend_kv.errors import TicketError
from ascend_kv.leases.ticket import Id, Ticket

_SAMPLE = re.compile(r"\A\d+_")
_COMPLETION = re.compile(r"cmpl-(.*)-(\d{1,7})(?:-[0-9a-f]{8})?", re.DOTALL)


class Contents(Struct, frozen=True, omit_defaults=True, rename=lambda name: f"remote_{name}"):
    """What a lease holds. The binding covers all but `batch`, so a wrong value is only a miss."""

    num_tokens: Annotated[int, Meta(gt=0, lt=1 << 32)]
    media: Id | None = None
    batch: Id | None = None  # under which P finds the leases of a completion's other prompts
    weight_version: str | None = None


class Handover(NamedTuple):
    ticket: Ticket
    contents: Contents

    @classmethod
    def parse(cls, params: Mapping[str, Any], secret: bytes) -> "Handover":
        # A router may know P by a better address than P does. A signed ticket cannot be redirected.
        moved = {name: value for name in ("host", "port") if (value := params.get(f"remote_{name}"))}
        ticket = Ticket.parse(params if secret else {**params, **moved}, secret)
        try:
            return cls(ticket, msgspec.convert(params, Contents, strict=False))
        except (msgspec.ValidationError, UnicodeError) as error:
            raise TicketError(f"malformed ticket: {error}") from None

    def as_params(self, request: Any, engine_id: str) -> dict[str, Any]:
        """The ticket's fields lie at the top, so that `ascend_kv.release` takes the whole object."""
        ours = {*Ticket.__struct_fields__, *Contents.__struct_encode_fields__}
        given = params_of(request).items()
        return {
            **{key: value for key, value in given if value is not None and key not in ours},
            **self.ticket.as_dict(),
            **msgspec.to_builtins(self.contents),
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_request_id": request.request_id,
            "remote_engine_id": engine_id,
            "remote_host": self.ticket.host,
            "remote_port": self.ticket.port,
        }


class FindPrompt(Message):
    """Answered with a Handover. vLLM returns only the first ticket of a list of prompts."""

    kind = "FindPrompt"
    batch: Id
    index: int


def params_of(request: Any) -> Mapping[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, Mapping) else {}


def parent_id(request_id: str) -> str:
    """With `n` above 1, vLLM makes a request for each sample, and numbers them in front."""
    return _SAMPLE.sub("", request_id)


def place_in_batch(request_id: str) -> tuple[str, int]:
    """The completion that a request is part of, if any, and the number of its prompt."""
    match = _COMPLETION.fullmatch(parent_id(request_id))
    return (match[1], int(match[2])) if match else ("", 0)


def media_of(request: Any) -> str | None:
    """Different images have the same placeholder tokens."""
    items = [(item.identifier, item.mm_position.offset) for item in request.mm_features]
    return hashlib.sha256(wire.encode(items)).hexdigest()[:32] if items else None


def prompt_digest(request: Any, contents: Contents) -> bytes:
    """A digest of all that the KV of the prompt's first tokens depends on."""
    count = contents.num_tokens
    lora = request.lora_request and request.lora_request.lora_name
    media = media_of(request) or contents.media  # a router may send D the tokens alone
    tokens = (request.prompt_token_ids or [])[:count]
    digest = hashlib.sha256(
        wire.encode((count, tokens, lora, request.cache_salt, media, contents.weight_version))
    )
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds[:count].cpu().contiguous().view(torch.uint8).numpy())
    return digest.digest()
