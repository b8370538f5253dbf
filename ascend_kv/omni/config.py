"""The stage connector's settings, from the `extra` of its entry in Omni's YAML."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ascend_kv.base import config, net
from ascend_kv.base.config import CommaSeparated, Count, Seconds
from ascend_kv.base.net import Address
from ascend_kv.base.settings import Settings

_HOST_BUFFER_BYTES = 1 << 30
_DEVICE_BUFFER_BYTES = 220 << 20  # the model has already taken nearly all device memory

_AddressText = Annotated[Address, BeforeValidator(lambda text: Address.parse(str(text)))]


class StageSettings(Settings):
    """A Node's settings, and those of the stage connector."""

    addresses: Annotated[tuple[_AddressText, ...], CommaSeparated] = ()
    buffer_bytes: Count | None = None
    expiry_s: Seconds = 300.0
    staging_bytes: Annotated[Count, Field(ge=1 << 20)] = 32 << 20

    @property
    def arena_bytes(self) -> int:
        default = _DEVICE_BUFFER_BYTES if self.transport == "datadist" else _HOST_BUFFER_BYTES
        return self.buffer_bytes or default

    @property
    def own_addresses(self) -> list[Address]:
        return [address for address in self.addresses if net.is_ours(address.host)]


def read(extra: Mapping[str, Any]) -> StageSettings:
    """Parses the settings. Unknown keys are ignored, because models keep their own settings in `extra`."""
    host = None if extra.get("host") == "auto" else extra.get("host")  # as Omni's own connectors spell it
    settings = config.parse(StageSettings, {**extra, "host": host, "port": None})
    if not settings.host and (ours := settings.own_addresses):
        return settings.model_copy(update={"host": ours[0].host})
    return settings
