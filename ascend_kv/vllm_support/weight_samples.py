"""Identifies a set of weights by a sample of its bytes, which is the same from files as from memory."""

import hashlib
import heapq
import os
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from ascend_kv.control import wire
from ascend_kv.memory.tensor_meta import wrap

Samples = dict[str, bytes]
"""By a tensor's name, a hash of its size and of one window of its bytes."""

MAX_TENSORS = 4096
WINDOW_BYTES = 16 << 10
_PARTS_OF_OTHER_FILES = 64
_READERS = 16  # a cold read from a network file system is all latency


class _Entry(msgspec.Struct, gc=False):
    """A tensor in the header of a safetensors file."""

    data_offsets: tuple[int, int] = 0, 0  # the file's own metadata has none


class _Header(NamedTuple):
    """Where a file's tensors lie."""

    path: Path
    data_start: int
    entries: dict[str, _Entry]


def of_files(files: Sequence[Path]) -> Samples:
    """Samples a checkpoint. How its tensors are divided among safetensors files makes no difference."""
    with ThreadPoolExecutor(_READERS) as readers:
        headers = list(readers.map(_header_of, files))
        names = set(chosen(set().union(*(header.entries for header in headers))))
        return dict(chain.from_iterable(readers.map(partial(_read, names), headers)))


def of_tensor(name: str, tensor: torch.Tensor) -> bytes:
    _, data = wrap(tensor, name)
    start = window_start(name, len(data))
    return _hash(len(data), data[start : start + WINDOW_BYTES].cpu().numpy().tobytes())


def digest(samples: Samples) -> str:
    return hashlib.sha256(wire.encode([(name, samples[name]) for name in chosen(samples)])).hexdigest()[:16]


def chosen(names: Iterable[str]) -> list[str]:
    """The tensors to sample. Routed experts come last, since a large model has a hundred thousand."""
    return heapq.nsmallest(
        MAX_TENSORS, names, key=lambda name: (".experts." in name, zlib.crc32(name.encode()), name)
    )


def _header_of(path: Path) -> _Header:
    if path.suffix != ".safetensors":  # its equal parts stand in for tensors
        size = path.stat().st_size
        step = max(-(-size // _PARTS_OF_OTHER_FILES), WINDOW_BYTES)
        parts = {f"{path.name} at {at}": _Entry((at, min(at + step, size))) for at in range(0, size, step)}
        return _Header(path, 0, parts)
    # The safetensors library tells no offsets, and its mapping would fault pages in one at a time.
    with path.open("rb") as file:
        text = file.read(int.from_bytes(file.read(8), "little"))
    entries = msgspec.json.decode(text, type=dict[str, _Entry | None])
    tensors = {name: entry for name, entry in entries.items() if entry and name != "__metadata__"}
    return _Header(path, 8 + len(text), tensors)


def _read(names: set[str], header: _Header) -> list[tuple[str, bytes]]:
    samples = []
    with header.path.open("rb", buffering=0) as file:
        for name in names & header.entries.keys():
            start, end = header.entries[name].data_offsets
            size = end - start
            at = header.data_start + start + window_start(name, size)
            samples.append((name, _hash(size, os.pread(file.fileno(), min(size, WINDOW_BYTES), at))))
    return samples


def window_start(name: str, size: int) -> int:
    """It depends on the name, so that the layers together cover every part of a fused matrix."""
    return zlib.crc32(name.encode()) % max(size - WINDOW_BYTES + 1, 1)


def _hash(size: int, window: bytes) -> bytes:
    return hashlib.sha256(size.to_bytes(8, "little") + window).digest()[:16]
