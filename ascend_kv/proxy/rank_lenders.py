"""The lenders of data parallel ranks that share an API server with a first rank, which alone registers."""

import time
from collections import defaultdict
from collections.abc import Iterable

from ascend_kv.discovery.registration import Beat
from ascend_kv.errors import CapacityError
from ascend_kv.proxy.instance import Instance
from ascend_kv.proxy.registry import MAX_INSTANCES

_EXPIRY_S = 4.0


class RankLenders:
    """Their names, from their heartbeats."""

    def __init__(self) -> None:
        self._heard_at: dict[tuple[str, str], float] = {}  # by API server and name

    def note(self, beat: Beat) -> None:
        key = beat.api_server or "", beat.lender or ""
        if beat.leaving or not all(key):
            self._heard_at.pop(key, None)
        elif key in self._heard_at or len(self._heard_at) < MAX_INSTANCES:
            self._heard_at[key] = time.monotonic()
        else:
            raise CapacityError(f"{MAX_INSTANCES} further ranks lend, which is the limit")

    def sweep(self, instances: Iterable[Instance]) -> None:
        """Forgets the silent ones, and gives each instance its own."""
        oldest = time.monotonic() - _EXPIRY_S
        self._heard_at = {key: heard_at for key, heard_at in self._heard_at.items() if heard_at > oldest}
        names: defaultdict[str | None, list[str]] = defaultdict(list)
        for api_server, name in self._heard_at:
            names[api_server].append(name)
        for instance in instances:
            instance.other_lenders = names[instance.beat.api_server] if instance.beat else []
