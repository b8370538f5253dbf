"""Chooses LLMDataDist's mode from the settings, CANN, the driver and the chip."""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ascend_kv.base import versions
from ascend_kv.base.settings import Settings
from ascend_kv.errors import ConfigError
from ascend_kv.transports.datadist import devices, library

OLDEST_DRIVER_FOR_1_3 = 25, 5
_RESOURCE_1_3 = '{"version": "1.3"}'
_MAX_RESOURCE_BYTES = 64 << 10


class Mode(NamedTuple):
    """A mode of LLMDataDist, and the LocalCommRes with which it starts."""

    name: Literal["listen", "hixl"]
    resource: str = ""  # if it is empty, the library finds the device's addresses itself

    @property
    def uses_hixl_cs(self) -> bool:
        """Whether the resource has version 1.3, which selects a quicker protocol of its own."""
        return bool(self.resource) and json.loads(self.resource)["version"] == "1.3"

    def __str__(self) -> str:
        return self.name + " (resource 1.3)" * self.uses_hixl_cs


def resolve(settings: Settings, chip: str) -> Mode:
    api, is_a5 = library.load(), devices.generation(chip) == "a5"
    # LLMConfig silently drops a property that its release lacks. Status codes are ints from CANN 9.1.
    if not hasattr(api.LLMConfig, "local_comm_res"):
        raise ConfigError("datadist needs CANN 8.5 or later; with an older one, use tcp, or a pipe's pool")
    driver = versions.series(versions.installed().get("driver", ""))  # empty if its record is not mounted
    has_1_3 = issubclass(api.LLMStatusCode, int) and (not driver or driver >= OLDEST_DRIVER_FOR_1_3)
    resource = _read_resource(settings.local_comm_res) if settings.local_comm_res else None
    best = Mode("hixl", (_RESOURCE_1_3 if has_1_3 else "") if resource is None else resource)
    name = settings.datadist_mode
    if name == "auto" or (name is None and is_a5):
        name = "hixl" if best.uses_hixl_cs or is_a5 else "listen"
    mode = best if name == "hixl" else Mode("listen", resource or "")
    _require_possible(mode, api, has_1_3=has_1_3, is_a5=is_a5)
    return mode


def advice(settings: Settings, chip: str) -> str | None:
    """Says what `auto` would gain, if the mode is unset and it would gain anything."""
    if settings.datadist_mode or resolve(settings, chip) == resolve(
        settings.model_copy(update={"datadist_mode": "auto"}), chip
    ):
        return None
    return (
        "datadist_mode is unset, which means listen, though this host has hixl mode: by the vendor's figures "
        "that moves small blocks up to 25 times as fast, with no packing"
    )


def properties(mode: Mode, settings: Settings) -> dict[str, object]:
    """Returns the properties of LLMConfig that select the mode and tune the link."""
    wanted = {
        "local_comm_res": mode.resource,
        "transfer_backend": "hixl" if mode.name == "hixl" else None,
        "sync_kv_timeout": library.milliseconds(settings.timeout_s),
        "rdma_traffic_class": settings.rdma_traffic_class,
        "rdma_service_level": settings.rdma_service_level,
    }
    return {name: value for name, value in wanted.items() if value is not None}


def _require_possible(mode: Mode, api: Any, *, has_1_3: bool, is_a5: bool) -> None:
    if mode.name == "listen" and is_a5:
        raise ConfigError("bad value 'listen' for datadist_mode: Atlas A5 has only hixl; set auto")
    if mode.name == "hixl" and not hasattr(api.LLMConfig, "transfer_backend"):
        raise ConfigError("bad value 'hixl' for datadist_mode: it needs CANN 9.0 or later")
    if mode.uses_hixl_cs and not (has_1_3 and mode.name == "hixl"):
        raise ConfigError(
            "local_comm_res has version 1.3, which needs CANN 9.1, driver 25.5 and datadist_mode auto or hixl"
        )


def _read_resource(path: str) -> str:
    """Reads a resource file. `{}` stands for none at all, as before CANN 9.1."""
    try:
        if (file := Path(path).expanduser()).stat().st_size > _MAX_RESOURCE_BYTES:
            raise ValueError(f"LLMDataDist takes at most {_MAX_RESOURCE_BYTES >> 10} KiB")
        fields = json.loads(file.read_bytes())
        if fields != {} and not (isinstance(fields, dict) and isinstance(fields.get("version"), str)):
            raise ValueError('expected a JSON object with a version in quotes, such as {"version": "1.3"}')
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"bad value {path!r} for local_comm_res: {getattr(error, 'strerror', error)}"
        ) from None
    return json.dumps(fields) if fields else ""
