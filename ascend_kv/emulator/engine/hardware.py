"""What the emulated chip, driver and wiring allow."""

import ipaddress
import os
from contextlib import suppress
from pathlib import Path

from .. import controls
from ..errors import StatusError, require
from .messages import Identity
from .options import Options


def physical_id(device: int) -> int:
    visible = [
        int(entry) for entry in os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").split(",") if entry.strip()
    ]
    return visible[device] if device < len(visible) else device


def check_start(options: Options) -> None:
    settings = controls.settings
    require(options.mode == "hixl" or not settings.is_a5, "Atlas A5 has only hixl mode", "FAILED")
    require(
        settings.has_driver_25_5 or not options.is_unlimited, "a 1.3 resource needs driver 25.5", "FAILED"
    )
    if settings.hccn_conf and options.mode != "pool":
        # The library matches a line's first bytes, and takes the rest for the address.
        key = f"address_{physical_id(options.device)}=".encode()
        lines = Path(settings.hccn_conf).read_bytes().split(b"\n")
        with suppress(ValueError, StopIteration):
            ipaddress.ip_address(next(line for line in lines if line.startswith(key))[len(key) :].decode())
            return
        raise StatusError("PARAM_INVALID", f"{settings.hccn_conf} has no valid {key.decode()} line")


def check_link(client: Identity, listener: Identity) -> None:
    """Raise the status with which a link between two v2 engines fails, if it does."""
    settings = controls.settings
    require(client.uses_hixl_cs == listener.uses_hixl_cs, "the two speak different protocols", "FAILED")
    registered = max(client.registered_bytes, listener.registered_bytes)
    require(registered <= settings.max_registered_bytes, "too much memory is registered", "LINK_FAILED")
    if client.host and client.host == listener.host:
        require(client.device != listener.device, "both ends are on one NPU", "LINK_FAILED")
        has_hccs = client.device // settings.hccs_group == listener.device // settings.hccs_group
        uses_roce = os.environ.get("HCCL_INTRA_ROCE_ENABLE") == "1"
        require(has_hccs or uses_roce, "the two have no HCCS between them", "FEATURE_NOT_ENABLED")
