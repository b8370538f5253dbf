"""A checkpoint's safetensors files as named tensors."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from ascend_kv.base.resources import capacity_errors
from ascend_kv.errors import ConfigError
from ascend_kv.memory.storage import read_mapped

_INDEX = "model.safetensors.index.json"


class _Index(msgspec.Struct):
    """The part of a checkpoint's index file that names each tensor's file."""

    weight_map: dict[str, str]


def files_of(folder: Path) -> list[Path]:
    """Lists a checkpoint's safetensors files.

    Raises ConfigError if its index or headers show that it is still being written.
    """
    with _reading(index := folder / _INDEX):
        if index.exists():
            names = set(msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values())
        else:
            names = {found.name for found in folder.glob("*.safetensors")}
    if not (files := [folder / name for name in sorted(names)]):
        raise ConfigError(f"there are no safetensors files in {folder}")
    for path in files:
        with _reading(path), safe_open(path, "pt"):
            pass
    return files


def mapped_tensors_in(folder: Path) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Yields a checkpoint's tensors without reading them. Raises ConfigError if a file changes meanwhile.

    They change with their files, and a plain read of one whose file was truncated ends the process.
    """
    for path, stamp in {path: _stamp(path) for path in files_of(folder)}.items():
        with _reading(path), safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                yield name, file.get_tensor(name)
                if _stamp(path) != stamp:
                    raise ConfigError(f"{path} changed while it was being read")


def tensors_in(folder: Path) -> Generator[tuple[str, torch.Tensor], None, None]:
    """Reads a checkpoint's tensors, one at a time. Raises ConfigError if a file changes meanwhile."""
    for name, mapped in mapped_tensors_in(folder):
        with capacity_errors():
            tensor = torch.empty_like(mapped)
        if not read_mapped(mapped, tensor):
            raise ConfigError(f"the file of {name} in {folder} changed while it was being read")
        yield name, tensor


def _stamp(path: Path) -> tuple[int, int, int]:
    with _reading(path):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with capacity_errors():
            yield
    except (OSError, RuntimeError, SafetensorError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
