"""Transports move bytes between two stores' memory, and know nothing of leases or models.

Each is a folder with a class that fits `base.Transport`, and a line in `TRANSPORTS` in base/settings.py.
"""

import pkgutil

from ascend_kv.base.settings import TRANSPORTS
from ascend_kv.transports.base import Transport


def choose(name: str, *, on_npu: bool) -> type[Transport]:
    """The class for a value of the setting `transport`. `auto` goes by where the caches are."""
    if name == "auto":
        name = "datadist" if on_npu else "tcp"  # whose class also tries `local`
    transport: type[Transport] = pkgutil.resolve_name(TRANSPORTS[name])
    return transport
