"""The two ends of a pipe, the traffic between them, and what can be done to them."""

import json
import random
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

from ascend_kv.tools.child import Child
from benchmarks.soak.fleet import freeze, unused_ports
from benchmarks.soak.ledger import Ledger
from benchmarks.soak.peers import LEASE_S, PATIENCE_S, Rig
from benchmarks.soak.pipe_ends import Receiver, Sender

_IN_ORDER_A_ROUND = 80
_KEYED_A_ROUND = 20
_EXPIRY_S = 3 * LEASE_S


class PipePair:
    """One sender and one receiver, either of which may be replaced at any moment."""

    def __init__(self, rig: Rig, seed: int) -> None:
        self._rig = rig
        self._random = random.Random(seed)
        self._secret = secrets.token_hex(16)
        (self._port,) = unused_ports(1)
        self._journal = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._ledger = Ledger()
        self._outcomes: Counter[str] = Counter()
        self._last_in_order: tuple[int, int] | None = None
        self._life = self._next_key = 0
        self._keys: list[int] = []
        self._sender, self._receiver = self._start_sender(), self._start_receiver()
        self.faults: dict[str, Callable[[], None]] = {
            "kill P": self._kill_sender,
            "kill D": lambda: self._replace_receiver(was_at_rest=False),
            "restart D": self._restart_receiver,
            "freeze P": lambda: freeze(self._sender, self._random.uniform(0.1, 1.3) * _EXPIRY_S),
            "freeze D": lambda: freeze(self._receiver, self._random.uniform(0.1, 1.3) * _EXPIRY_S),
            "cut P's connections": lambda: self._sender.cut_connections(),
            "cut D's connections": lambda: self._receiver.cut_connections(),
            "let tensors expire": self._neglect,
            "ask for a key again": lambda: self._receiver.receive(0, self._keys[-1:]),
        }

    def round(self, fault: str) -> Counter[str]:
        """Starts a batch of sends and receives, injects the fault among them, and gives their outcomes."""
        self._next_key += _KEYED_A_ROUND
        self._keys = self._sender.send_keyed(range(self._next_key - _KEYED_A_ROUND, self._next_key))
        self._receiver.finish()
        self._sender.begin("send", _IN_ORDER_A_ROUND)
        self._receiver.begin("receive", _IN_ORDER_A_ROUND, self._keys)
        time.sleep(self._random.uniform(0, 0.05))
        self.faults[fault]()
        for end in (self._sender, self._receiver):
            end.finish()
        return self._audit()

    def drain(self) -> Counter[str]:
        """Gives the outcomes of receiving, in peace, until a tensor that was just sent has arrived."""
        deadline = time.monotonic() + PATIENCE_S
        life, first = self._sender.send(0)
        outcomes: Counter[str] = Counter()
        while not self._last_in_order or self._last_in_order < (life, first):
            if time.monotonic() > deadline:
                return outcomes + Counter(["hung"])
            self._sender.send(1)
            self._receiver.receive(_IN_ORDER_A_ROUND, [])
            outcomes += self._audit()
        return outcomes

    def close(self) -> None:
        for end in (self._sender, self._receiver):
            with end:
                end.kill()
        self._journal.close()

    def _audit(self) -> Counter[str]:
        self._read_journal()
        outcomes, self._outcomes = self._outcomes, Counter()
        return outcomes

    def _read_journal(self) -> str:
        """Enters the new events in the ledger, and returns the kind of the last."""
        kind = ""
        for kind, *arguments in map(json.loads, self._journal.readlines()):
            self._outcomes[getattr(self._ledger, kind)(*arguments)] += 1
            if kind == "tensor":
                self._last_in_order = arguments[0], arguments[1]
        return kind

    def _config(self, role: str) -> SimpleNamespace:
        extra = {
            "transport": self._rig.transport,
            "secret": self._secret,
            "lease_s": LEASE_S,
            "timeout_s": LEASE_S,
            "expiry_s": _EXPIRY_S,
            "threads": 1,
            "staging_bytes": 2 << 20,
            # To the emulator, device IPs are only names.
            "prefill_device_ips": "198.51.100.10",
            "decode_device_ips": "198.51.100.20",
            "llmdatadist_comm_port": self._port,
        }
        return SimpleNamespace(
            kv_role=role, kv_port=self._port, kv_buffer_size=4 << 20, kv_connector_extra_config=extra
        )

    def _start_sender(self) -> Child:
        return Child(Sender, self._rig, self._config("kv_producer"), self._life, timeout_s=2 * PATIENCE_S)

    def _start_receiver(self) -> Child:
        journal = Path(self._journal.name)
        return Child(Receiver, self._rig, self._config("kv_consumer"), journal, timeout_s=2 * PATIENCE_S)

    def _kill_sender(self) -> None:
        with self._sender:
            self._sender.kill()
        self._life += 1
        self._sender = self._start_sender()

    def _replace_receiver(self, *, was_at_rest: bool) -> None:
        with self._receiver:
            self._receiver.kill()
        # After a failure, it may still have had a gap to report.
        self._ledger.replace_reader(was_at_rest=self._read_journal() == "tensor" and was_at_rest)
        self._receiver = self._start_receiver()

    def _restart_receiver(self) -> None:
        self._receiver.finish()
        self._sender.send(_KEYED_A_ROUND)
        self._replace_receiver(was_at_rest=True)

    def _neglect(self) -> None:
        self._receiver.finish()
        self._sender.send(_IN_ORDER_A_ROUND)
        time.sleep(_EXPIRY_S)
