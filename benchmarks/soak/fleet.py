"""Prefill and decode processes, the traffic between them, and what can be done to them."""

import os
import random
import secrets
import signal
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from itertools import product

import numpy as np

from ascend_kv.base import config, net
from ascend_kv.base.settings import Settings
from ascend_kv.control.endpoint import Caller
from ascend_kv.core.packed import Gather, Pack, Packed
from ascend_kv.leases.ticket import Ticket
from ascend_kv.tools.child import Child
from benchmarks.soak.peers import BLOCK_WORDS, LEASE_S, PATIENCE_S, Decode, Offer, Prefill, Rig, settings_of
from benchmarks.soak.split import Scheduler

_OFFERS_A_ROUND = 100
_IMPATIENCE = 0.03


class Fleet:
    """The first peer of each kind is never killed, so that whatever it leaks adds up."""

    def __init__(self, rig: Rig, prefills: int, decodes: int, seed: int) -> None:
        self._rig = rig
        self._random = random.Random(seed)
        self._secret = secrets.token_hex(16)
        self._kinds: list[type[Prefill | Decode]] = [Prefill] * prefills + [Decode] * decodes
        self._prefills, self._decodes = range(prefills), range(prefills, prefills + decodes)
        self._ports = unused_ports(len(self._kinds))
        self._schedulers: dict[int, Child] = {}  # by their prefill peer, if the rig is split
        self._peers = [self._start(index) for index in range(len(self._kinds))]
        self.faults: dict[str, Callable[[], None]] = {
            "kill P": lambda: self._restart(self._random.choice(self._prefills[1:])),
            "kill D": lambda: self._restart(self._random.choice(self._decodes[1:])),
            "freeze P": lambda: self._freeze(
                self._random.choice([self._any(self._prefills), *self._schedulers.values()])
            ),
            "freeze D": lambda: self._freeze(self._any(self._decodes)),
            "cut P's connections": lambda: self._any(self._prefills).cut_connections(),
            "cut D's connections": lambda: self._any(self._decodes).cut_connections(),
            "revoke leases": lambda: self._any(self._prefills).revoke_all(),
            "cancel pulls": lambda: self._any(self._decodes).cancel_all(),
            "fill P's arena": self._fill_arena,
        }

    def round(self, fault: str) -> Counter[str]:
        """Starts a batch of pulls, injects the fault among them, and gives their outcomes."""
        for index in self._prefills:
            self._peers[index].begin("offer", _OFFERS_A_ROUND, _IMPATIENCE)
        offers: list[Offer] = [offer for index in self._prefills for offer in self._peers[index].finish()]
        self._random.shuffle(offers)
        for turn, index in enumerate(self._decodes):
            self._peers[index].begin("start", offers[turn :: len(self._decodes)])
        time.sleep(self._random.uniform(0, 0.02))
        self.faults[fault]()
        return sum((self._peers[index].outcomes() for index in self._decodes), Counter())

    def stranded_blocks(self) -> int:
        return sum(self._peers[index].stranded_blocks() for index in self._prefills)

    def broken_pairs(self) -> int:
        """The pairs that cannot transfer, now that they are left in peace."""
        return sum(not self._transfers(*pair) for pair in product(self._prefills, self._decodes))

    def shrink(self) -> None:
        """Replaces the mortal peers with ones that nobody has met."""
        for index in (*self._prefills[1:], *self._decodes[1:]):
            self._restart(index)

    def usage(self) -> dict[str, int]:
        """What the two immortal peers hold."""
        peers = {"P": self._peers[self._prefills[0]], "D": self._peers[self._decodes[0]]}
        return {f"{role} {name}": n for role, peer in peers.items() for name, n in peer.usage().items()}

    def close(self) -> None:
        for peer in (*self._peers, *self._schedulers.values()):
            with peer:
                pass

    def _start(self, index: int) -> Child:
        settings = settings_of(self._rig, self._ports[index], self._secret)
        if self._rig.is_split and index in self._prefills:
            self._schedulers[index] = Child(Scheduler, Settings(**settings), len(BLOCK_WORDS))
            self._schedulers[index].finish()
        arguments = self._rig, index % 8, self._random.getrandbits(32), settings
        return Child(self._kinds[index], *arguments, timeout_s=2 * PATIENCE_S)

    def _any(self, indices: range) -> Child:
        return self._peers[self._random.choice(indices)]

    def _restart(self, index: int) -> None:
        for victim in filter(None, (self._peers[index], self._schedulers.get(index))):
            with victim:
                victim.kill()
        self._peers[index] = self._start(index)

    def _freeze(self, peer: Child) -> None:
        freeze(peer, self._random.uniform(0.1, 1.6) * LEASE_S)

    def _fill_arena(self) -> None:
        """Plays readers that take every staging slot and then vanish."""
        prefill = self._any(self._prefills)
        for offer in prefill.offer(1):
            ticket = Ticket.parse(offer.ticket, self._secret.encode())
            strip = Gather(0, np.int64(offer.blocks[0]).tobytes(), 0, 8, 1, 0)
            caller = Caller(config.parse(Settings, {"secret": self._secret}))
            store, requests = (
                prefill.store_address(),
                (Pack(ticket.id, secrets.token_hex(16), [strip]) for _ in range(8)),
            )
            wait([caller.call(store, request, Packed) for request in requests])
            caller.close()

    def _transfers(self, prefill: int, decode: int) -> bool:
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            self._peers[decode].start(self._peers[prefill].offer(1))
            if self._peers[decode].outcomes()["right"]:
                return True
        return False


def freeze(peer: Child, seconds: float) -> None:
    os.kill(peer.pid, signal.SIGSTOP)
    try:
        time.sleep(seconds)
    finally:
        os.kill(peer.pid, signal.SIGCONT)


def unused_ports(count: int) -> list[int]:
    """Below the range that the kernel hands out, so that none is taken while its peer restarts."""
    candidates = random.sample(range(20000, 30000), 1000)
    with ExitStack() as held:
        probes = [held.enter_context(net.listen(["127.0.0.1"], candidates)[0]) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]
