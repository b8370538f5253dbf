"""A process's control plane: the loop, the client, and a server where it takes calls too."""

import secrets
from collections.abc import Sequence
from contextlib import ExitStack

from ascend_kv.base import net
from ascend_kv.base.settings import Settings
from ascend_kv.control.client import Client
from ascend_kv.control.loop import Loop
from ascend_kv.control.server import Server
from ascend_kv.errors import ConfigError, PeerError

# The last replies must still leave: one of them may tell a reader that its pull succeeded.
_LINGER_MS = 500


class Caller:
    """A control thread that sends requests and takes none."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.loop = Loop()
        self._client = Client(self.loop, settings.secret_bytes, settings.timeout_s)
        self.call = self._client.call

    def close(self) -> None:
        self.loop.close(self._close_sockets)

    def _close_sockets(self) -> None:
        self._client.close(_LINGER_MS)


class Endpoint(Caller):
    """A control thread that sends requests and answers them.

    It has a random boot id, by which peers tell it from a later process at the same address.
    """

    def __init__(self, settings: Settings, also_at: Sequence[str] = ()) -> None:
        host = (settings.host or net.default_host()).strip("[]")
        try:
            self.ips = list(dict.fromkeys(net.resolve(name) for name in (host, *also_at)))
        except PeerError as error:
            raise ConfigError(str(error)) from None
        self.ips = [ip for ip in self.ips if net.is_wildcard(ip)][:1] or self.ips
        if not settings.secret_bytes:
            for ip in self.ips:
                net.warn_if_exposed(ip)
        advertised = net.default_host() if net.is_wildcard(host) else host
        self.boot = secrets.token_hex(16)
        super().__init__(settings)
        with ExitStack() as unless_started:
            unless_started.callback(self.loop.close, super()._close_sockets)
            listeners = net.listen(self.ips, [settings.port] if settings.port else settings.free_ports)
            for listener in listeners:
                unless_started.enter_context(listener)
            self.address = net.Address(advertised, listeners[0].getsockname()[1])
            self.server = self.loop.run(lambda: Server(self.loop, listeners, settings.secret_bytes))
            unless_started.pop_all()

    def _close_sockets(self) -> None:
        super()._close_sockets()
        self.server.close(_LINGER_MS)
