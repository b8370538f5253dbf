"""Request traces in the format that Moonshot AI published with Mooncake: one JSON object a line."""

from collections.abc import Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ascend_kv.errors import ConfigError

TOKENS_PER_HASH = 512


class Prompt(Struct):
    """One request of a trace."""

    input_length: Annotated[int, Meta(ge=0, le=1 << 30)]
    hash_ids: tuple[int | str, ...] = ()  # equal ids stand for equal prefixes
    timestamp: float = 0  # in milliseconds


def read(path: Path, limit: int | None = None) -> list[Prompt]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            prompts = [_parse(line, f"{path}, line {number}") for number, line in islice(lines, limit)]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read the trace {path}: {getattr(error, 'strerror', error)}") from None
    if not any(prompt.input_length for prompt in prompts):
        raise ConfigError(f"the trace {path} has no request with a prompt")
    return prompts


def missing_blocks(prompts: Sequence[Prompt], decodes: int, tokens_per_block: int) -> list[int]:
    """Returns the number of blocks that each request must pull, after prefix cache hits.

    Requests go to the decode instances round robin, and their prefix caches never evict.
    """
    seen: list[set[int | str]] = [set() for _ in range(decodes)]
    counts = []
    for number, prompt in enumerate(prompts):
        cached = seen[number % decodes]
        hit = TOKENS_PER_HASH * len(list(takewhile(cached.__contains__, prompt.hash_ids)))
        whole = -(-prompt.input_length // tokens_per_block)
        counts.append(whole - hit // tokens_per_block if hit < prompt.input_length else 0)
        cached.update(prompt.hash_ids)
    return counts


def _parse(line: str, where: str) -> Prompt:
    try:
        return msgspec.json.decode(line, type=Prompt, strict=False)  # spreadsheets write 600 as 600.0
    except msgspec.DecodeError as error:
        raise ConfigError(f"{where}: {error}") from None
