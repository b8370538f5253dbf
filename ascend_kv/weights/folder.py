"""A checkpoint's safetensors files as named tensors, which are mapped rather than read."""

from collections.abc import Generator
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from ascend_kv.errors import ConfigError

_INDEX = "model.safetensors.index.json"


class _Index(msgspec.Struct):
    """The part of a checkpoint's index file that names each tensor's file."""

    weight_map: dict[str, str]


def files_of(folder: Path) -> list[Path]:
    """Lists a checkpoint's safetensors files.

    Raises ConfigError if its index or headers show that it is still being written.
    """
    path = folder / _INDEX
    try:
        if path.exists():
            names = set(msgspec.json.decode(path.read_bytes(), type=_Index).weight_map.values())
        else:
            names = {found.name for found in folder.glob("*.safetensors")}
        files = [folder / name for name in sorted(names)]
        for path in files:
            with safe_open(path, "pt"):
                pass
    except (OSError, SafetensorError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not files:
        raise ConfigError(f"there are no safetensors files in {folder}")
    return files


def tensors_in(folder: Path) -> Generator[tuple[str, torch.Tensor], None, None]:
    for path in files_of(folder):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118 (not a dict)
