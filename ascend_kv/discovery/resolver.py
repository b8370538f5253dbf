"""Keeps track of the addresses that a proxy's name stands for."""

import logging
import socket
import threading
from collections.abc import Callable

from ascend_kv.base.net import Address

log = logging.getLogger(__name__)

_PERIOD_S = 2.0
_CLOSE_S = 0.1


class Resolver:
    """Looks one name up again and again, on a thread of its own, because a look-up can block for long."""

    def __init__(self, name: Address, on_found: Callable[[set[Address]], object]) -> None:
        """`on_found` gets the result of each look-up that succeeds."""
        self._name = name
        self._on_found = on_found
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ascend_kv-resolver", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_CLOSE_S)

    def _run(self) -> None:
        is_failing = False
        while not self._closed.is_set():
            try:
                self._on_found(_addresses_of(self._name))
                is_failing = False
            except (OSError, UnicodeError) as error:
                if not is_failing:
                    log.warning("the proxy's name %r does not resolve for now: %s", self._name.host, error)
                is_failing = True
            self._closed.wait(_PERIOD_S)


def _addresses_of(name: Address) -> set[Address]:
    """Every IPv4 address, or else every IPv6 one. A name that has both lists each proxy twice."""
    found = socket.getaddrinfo(name.host, None, type=socket.SOCK_STREAM)
    ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
    return {Address(str(entry[4][0]), name.port) for entry in ipv4 or found}
