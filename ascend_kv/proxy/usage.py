"""Puts P's count of cached tokens into D's usage.

To D, all that it loaded was cached. Only P knows how much of that had to be computed.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from ascend_kv.proxy.apis import Api
from ascend_kv.proxy.replies import BAD_JSON

_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_TOLD_TO_D = "remote_prefill_cached_tokens"  # by later vLLMs, whose D then reports it


class PrefillUsage:
    """What P said of one prompt."""

    def __init__(self, api: Api) -> None:
        self._keys = api.cache_usage
        self._counts: dict[str, Any] | None = None  # None leaves D's as they are
        self.is_final = False  # a continuation's prefill is not the client's

    def note_prefill(self, usage: Mapping[str, Any], params: Mapping[str, Any]) -> None:
        if not self.is_final:
            counts = {key: usage[key] for key in self._keys if usage.get(key) is not None}
            is_silent = self._keys[-1] not in counts and len(counts) <= 1
            self._counts = None if not usage or (is_silent and _TOLD_TO_D in params) else counts

    def corrected(self, data: bytes) -> bytes:
        """Edits an answer or an event's JSON. Returns `data` itself if there is nothing to change."""
        if self._counts is None:
            return data
        try:
            fields = _FIELDS.decode(data)
            if "response" in fields:
                before = bytes(fields["response"])
                key, after = "response", self.corrected(before)
                is_same = after is before
            else:
                usage = msgspec.json.decode(fields["usage"], type=dict)
                counts = {key: _shaped_like(usage.get(key), value) for key, value in self._counts.items()}
                is_same = all(usage.get(key) == counts.get(key) for key in self._keys)
                kept = {key: value for key, value in usage.items() if key not in self._keys}
                key, after = "usage", msgspec.json.encode(kept | counts)
        except (*BAD_JSON, KeyError):
            return data
        return data if is_same else msgspec.json.encode(fields | {key: Raw(after)})


def _shaped_like(model: object, counts: object) -> object:
    """Drops the nulls that `model` lacks. vLLM leaves them out of a stream, and P's answer was none."""
    if not (isinstance(model, dict) and isinstance(counts, dict)):
        return counts
    return {key: value for key, value in counts.items() if value is not None or key in model}
