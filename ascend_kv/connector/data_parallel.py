"""When a data parallel rank may stop, given the ranks that another supervisor runs."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ascend_kv.base.net import Address
from ascend_kv.discovery.supervision import Peers
from ascend_kv.vllm_support.internals import EngineCoreAccess

_STOPPING, _IDLE = "ascend_kv/stopping", "ascend_kv/idle"
_CONNECT_S = 1.0


def peers_of(core: EngineCoreAccess, parallel: Any) -> Peers | None:
    if core.steps_with_others:
        return _SteppingRanks(core.add_to_shared_count, parallel)
    has_own_server = parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
    is_on_first_host = parallel.data_parallel_rank_local in (None, parallel.data_parallel_index)
    is_headless = not (has_own_server or is_on_first_host)
    return _ApiServer(address) if is_headless and (address := core.api_server) else None


class _SteppingRanks:
    """The ranks of a mixture of experts. They step together, so all drain when one does, and stop as one."""

    def __init__(self, add: Callable[[str, int], int], parallel: Any) -> None:
        self._add = add
        self._parallel = parallel
        self._is_idle = False

    def is_any_stopping(self) -> bool:
        with suppress(ConnectionError):
            return self._add(_STOPPING, 0) > 0
        return False

    def are_idle(self, is_idle: bool) -> bool:
        change, self._is_idle = is_idle - self._is_idle, is_idle
        with suppress(ConnectionError):
            self._add(_STOPPING, 1)
            return bool(self._add(_IDLE, change) >= self._parallel.data_parallel_size)
        return is_idle  # the first rank has ended, so there is nobody to wait for


class _ApiServer:
    """The API server of a headless rank. It may hand over a request for as long as it runs."""

    def __init__(self, address: Address) -> None:
        self._address = address

    def is_any_stopping(self) -> bool:
        return False

    def are_idle(self, is_idle: bool) -> bool:
        with suppress(OSError), socket.create_connection(self._address, _CONNECT_S):
            return False
        return True
