"""Knows an engine's LoRA adapters by their content, since a name or a path can be given to another."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ascend_kv.control import wire
from ascend_kv.vllm_support import weight_samples

log = logging.getLogger(__name__)

_FILES = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt"

_Stamp = dict[Path, tuple[int, int, int]]
"""The inode, size and change time of each of an adapter's files."""


@dataclass(slots=True)
class _Adapter:
    """What vLLM has loaded under one name."""

    number: int | None  # vLLM's id, or None once it is removed
    folder: Path
    stamp: _Stamp
    digest: str | None  # None if its files could not be read
    is_replacement: bool  # the name has stood for other content


class LoraDigests:
    """The digest of each adapter, taken from its files when vLLM loads them."""

    def __init__(self, folder_of: Callable[[str], Path], config: Any = None) -> None:
        """`config` is vLLM's LoRAConfig, which says to which modules an adapter is applied."""
        applied_to = config and (sorted(config.target_modules or ()), config.enable_tower_connector_lora)
        self._settings = {"": wire.encode(applied_to)}
        self._folder_of = folder_of
        self._adapters: dict[str, _Adapter] = {}

    @contextmanager
    def loading(self, lora: Any) -> Iterator[None]:
        """Surrounds vLLM's load of an adapter. If that fails, the one before it stays."""
        adapter = None if self._loaded(lora) and not lora.load_inplace else self._read(lora)
        yield
        if adapter:
            self._adapters[lora.lora_name] = adapter

    def removed(self, number: int) -> None:
        for adapter in self._adapters.values():
            if adapter.number == number:
                adapter.number = None

    def refresh(self, lora: Any) -> str | None:
        """Looks at the files of a request's adapter. Returns a salt if the prefix cache needs one.

        vLLM's prefix cache goes by an adapter's name, so it may hold the KV of an earlier one.
        """
        adapter = known = self._loaded(lora)
        if not adapter or _stamp(adapter.folder) not in (adapter.stamp, {}):
            adapter = self._adapters[lora.lora_name] = self._read(lora)
            # vLLM reads the files again whenever it has evicted the adapter, so it may have either.
            if known and known.digest != adapter.digest and not lora.load_inplace:
                log.warning(
                    "the files of LoRA %r have changed; load it again to hand KV over", lora.lora_name
                )
                adapter.digest = f"unknown-{secrets.token_hex(8)}"
        return adapter.digest if adapter.is_replacement else None

    def digest(self, lora: Any) -> str | None:
        return self._adapters[lora.lora_name].digest

    def _loaded(self, lora: Any) -> _Adapter | None:
        known = self._adapters.get(lora.lora_name)
        return known if known and known.number == lora.lora_int_id else None

    def _read(self, lora: Any) -> _Adapter:
        folder = self._folder_of(lora.lora_path)
        if not (digest := self._digest(stamp := _stamp(folder))):
            log.warning("LoRA %r is known by its name alone, since %s cannot be read", lora.lora_name, folder)
        earlier = self._adapters.get(lora.lora_name)
        is_replacement = bool(earlier and (earlier.is_replacement or earlier.digest != digest))
        return _Adapter(lora.lora_int_id, folder, stamp, digest, is_replacement)

    def _digest(self, stamp: _Stamp) -> str | None:
        try:
            samples = weight_samples.of_files(list(stamp))
        except (OSError, MemoryError, OverflowError, msgspec.DecodeError):  # a file may be half written
            return None
        return weight_samples.digest(samples | self._settings) if samples else None


def _stamp(folder: Path) -> _Stamp:
    stamp = {}
    for name in _FILES:
        with suppress(OSError):
            status = (folder / name).stat()
            stamp[folder / name] = status.st_ino, status.st_size, status.st_ctime_ns
    return stamp
