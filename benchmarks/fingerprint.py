"""The time to sample a checkpoint of DeepSeek-V3's tensors for the fingerprint, from disk and from the cache.

The files are sparse. Only their headers and the windows that are sampled hold data.
"""

import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from ascend_kv.vllm_support import weight_samples
from benchmarks import goals

_FILES, _LAYERS, _DENSE_LAYERS, _EXPERTS = 163, 61, 3, 256
_ATTENTION = {
    "q_a_proj": (1536, 7168),
    "q_b_proj": (24576, 1536),
    "kv_a_proj_with_mqa": (576, 7168),
    "kv_b_proj": (32768, 512),
    "o_proj": (7168, 16384),
}


def _tensors() -> Iterator[tuple[str, int]]:
    """The name and size of each FP8 matrix, and of its scales."""
    for layer in range(_LAYERS):
        matrices = {f"self_attn.{name}": shape for name, shape in _ATTENTION.items()}
        experts = [f"mlp.experts.{number}" for number in range(_EXPERTS)]
        owners, width = (
            (["mlp"], 18432) if layer < _DENSE_LAYERS else (["mlp.shared_experts", *experts], 2048)
        )
        matrices |= {
            f"{owner}.{part}_proj": (width, 7168) for owner in owners for part in ("gate", "up", "down")
        }
        for name, shape in matrices.items():
            yield f"model.layers.{layer}.{name}.weight", math.prod(shape)
            yield f"model.layers.{layer}.{name}.weight_scale_inv", math.prod(shape) // 4096


def _write(path: Path, tensors: list[tuple[str, int]], sampled: set[str]) -> None:
    header, end = {}, 0
    for name, size in tensors:
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        at = file.write(len(text).to_bytes(8, "little") + text)
        for name, size in tensors:
            if name in sampled:
                file.seek(at + weight_samples.window_start(name, size))
                file.write(os.urandom(min(size, weight_samples.WINDOW_BYTES)))
            at += size
        file.truncate(at)
        os.fsync(file)


def _seconds(files: list[Path], *, is_cold: bool) -> float:
    for path in files if is_cold else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    weight_samples.digest(weight_samples.of_files(files))
    return time.perf_counter() - began


def main() -> None:
    rounds = goals.parser(__doc__, rounds=5).parse_args().rounds
    tensors = list(_tensors())
    sampled, per_file = set(weight_samples.chosen(dict(tensors))), -(-len(tensors) // _FILES)
    with TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.safetensors") for number in range(_FILES)]
        for number, path in enumerate(files):
            _write(path, tensors[number * per_file :][:per_file], sampled)
        cold, warm = (median(_seconds(files, is_cold=c) for _ in range(rounds)) for c in (True, False))
    basis = f"{sum(size for _, size in tensors) / 1e9:.0f} GB in {len(tensors)} tensors"
    goals.show(
        [goals.Figure("from disk", cold, "s", basis), goals.Figure("from the page cache", warm, "s", basis)]
    )


if __name__ == "__main__":
    main()
