"""An engine's side of its registration with P/D proxies or routers.

The engine holds the truth about its drain. Each beat states it, and a reply that differs is an order.
"""

import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from ascend_kv.base import net
from ascend_kv.base.closing import Closer
from ascend_kv.base.net import Address
from ascend_kv.control import wire
from ascend_kv.control.loop import Loop
from ascend_kv.discovery import registration
from ascend_kv.discovery.connection import ProxyConnection
from ascend_kv.discovery.registration import Beat, BeatReply, Prefiller
from ascend_kv.discovery.resolver import Resolver
from ascend_kv.errors import ProtocolError

log = logging.getLogger(__name__)

# vllm-router forgets an instance after 4 to 5 s, so three beats in a row may be lost.
_PERIOD_S = 1.0
_DRAINING_PERIOD_S = 0.25
_GOODBYE_MS = 200


class Heartbeat:
    """Sends an engine's heartbeats to every proxy, on a thread that no forward pass or transfer can block."""

    def __init__(
        self,
        proxies: Address | Sequence[Address],
        beats: Sequence[Beat],
        secret: bytes,
        on_prefillers: Callable[[Sequence[Prefiller]], None] | None = None,
        has_work: Callable[[], bool] = lambda: False,
    ) -> None:
        """`beats` describe the engine, one for each of its roles. Neither callback may block."""
        self._beats = beats
        self._secret = secret
        self._on_prefillers = on_prefillers
        self._has_work = has_work
        self._boot = secrets.token_hex(16)
        self._number = 0
        self._is_draining = self._is_stopping = self._was_drained = False
        self._changed_after = 0  # the last beat before the drain was turned on or off
        names = [proxies] if isinstance(proxies, Address) else proxies
        self._addresses = {name: {name} for name in names if net.is_numeric(name.host)}
        self._connections: dict[Address, ProxyConnection] = {}
        self._aliases: dict[Address, ProxyConnection] = {}  # second addresses of proxies that we reach
        self._loop = loop = Loop()
        self._resolvers = [
            Resolver(name, partial(loop.post, self._on_resolved, name))
            for name in set(names) - self._addresses.keys()
        ]
        self._close = Closer(self._close_parts)
        loop.run(self._update_connections)
        loop.every(_PERIOD_S, self._tick)
        loop.every(_DRAINING_PERIOD_S, self._follow_drain)

    def drain_for_good(self) -> bool:
        """Announces that the engine is stopping. Returns whether it has no work left, and will get none."""
        return self._loop.run(self._drain_for_good)

    def close(self) -> None:
        """Says goodbye."""
        self._close()

    def _close_parts(self) -> None:
        for resolver in self._resolvers:
            resolver.close()
        self._loop.close(self._say_goodbye)

    def _say_goodbye(self) -> None:
        for connection in self._connections.values():
            self._beat(connection, leaving=True)
            connection.close(_GOODBYE_MS)

    # Connections

    def _on_resolved(self, name: Address, addresses: set[Address]) -> None:
        self._addresses[name] = addresses
        self._update_connections()

    def _update_connections(self) -> None:
        self._aliases = {alias: first for alias, first in self._aliases.items() if first.is_answering}
        wanted = set[Address]().union(*self._addresses.values()) - self._aliases.keys()
        for address in self._connections.keys() - wanted:
            # A proxy that has left its name may still be serving.
            if address in self._aliases or not self._connections[address].is_answering:
                self._connections.pop(address).close()
        for address in () if self._is_stopping else wanted - self._connections.keys():
            # An identity that is guessed, or that reaches one proxy twice, takes the connection over.
            identity = None if self._secret or self._connections else self._beats[0].zmq_address.encode()
            self._connections[address] = ProxyConnection(
                self._loop, address, identity, self._beat, self._hear
            )

    def _note_if_alias(self, connection: ProxyConnection) -> None:
        """Gives up a second address of one proxy, whose beats would look like replays of the first's."""
        for other in self._connections.values():
            is_rival = other is not connection and other.is_answering and other.address not in self._aliases
            if is_rival and other.proxy_id and other.proxy_id == connection.proxy_id:
                self._aliases[connection.address] = other
                self._loop.post(self._update_connections)

    # Beats

    def _tick(self) -> None:
        self._update_connections()
        self._beat_to_all()

    def _beat_to_all(self) -> None:
        self._was_drained = self._is_drained()
        for connection in self._connections.values():
            self._beat(connection)

    def _beat(self, connection: ProxyConnection, *, leaving: bool = False) -> None:
        if connection.has_left:
            return
        # Only a goodbye, and the silence after it, stop the requests of a proxy that ignores our drain.
        connection.has_left = leaving or (self._is_stopping and not connection.proxy_id)
        for beat in self._beats:
            self._number += 1
            ours = replace(
                beat,
                version=registration.VERSION,
                boot=self._boot,
                number=self._number,
                challenge=connection.answer.challenge if connection.answer else None,
                draining=self._is_draining,
                drained=self._was_drained,
                stopping=self._is_stopping,
                leaving=connection.has_left,
            )
            connection.send(registration.seal(ours, self._secret))

    def _hear(self, connection: ProxyConnection, frame: bytes) -> None:
        try:
            answer = wire.decode(frame, BeatReply)
        except ProtocolError:
            return
        last = connection.answer
        is_new = answer.boot == self._boot and answer.number > (last.number if last else 0)
        if not (is_new and registration.is_authentic(frame, BeatReply, self._secret)):
            return
        if self._on_prefillers:
            self._on_prefillers(answer.prefillers)
        if answer.number % len(self._beats):
            return  # the proxy has yet to hear our other role
        connection.note_answer(answer)
        if not last or last.proxy != answer.proxy:
            self._note_if_alias(connection)
        if self._is_order(answer, last):
            self._set_draining(answer.draining)
        elif answer.again and not (last and last.challenge == answer.challenge):
            self._beat(connection)
        elif self._is_drained() != self._was_drained:
            self._beat_to_all()

    # The drain

    def _is_order(self, answer: BeatReply, last: BeatReply | None) -> bool:
        if self._is_stopping or answer.draining == self._is_draining:
            return False
        if answer.proxy:  # it repeats an order until a beat obeys, so a reply to an older beat can be skipped
            return answer.number > self._changed_after
        # Release 0.1.0 repeats its own view for ever, which must not undo what other proxies order.
        return answer.draining != bool(last and last.draining)

    def _set_draining(self, is_draining: bool) -> None:
        log.info("this engine %s", "is draining" if is_draining else "takes requests again")
        self._is_draining, self._changed_after = is_draining, self._number
        self._beat_to_all()

    def _follow_drain(self) -> None:
        if self._is_draining and not self._was_drained:
            self._beat_to_all()

    def _drain_for_good(self) -> bool:
        if not self._is_stopping:
            self._is_stopping = True
            self._set_draining(True)
        return self._is_drained()

    def _is_drained(self) -> bool:
        return (
            self._is_draining
            and not any(map(self._may_send_work, self._connections.values()))
            and not self._has_work()
        )

    def _may_send_work(self, connection: ProxyConnection) -> bool:
        """A proxy that is stopping answers no more, but still sends on what it took. So silence must last."""
        if connection.has_left:
            return connection.remembers_us
        if connection.is_newly_replaced:
            return True
        answer = connection.answer
        if not (answer and answer.proxy and connection.is_answering):
            return False
        return answer.busy or answer.again or not answer.draining or answer.number <= self._changed_after
