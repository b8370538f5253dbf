"""AscendKVConnector for vllm-omni, which implements Omni's interface with an outbox and an inbox."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from vllm_omni.distributed.omni_connectors.connectors.base import OmniConnectorBase

from ascend_kv.base.closing import Closer
from ascend_kv.base.net import Address
from ascend_kv.core.mailbox import Mailbox
from ascend_kv.errors import KVError
from ascend_kv.omni import codec
from ascend_kv.omni import config as stage_config
from ascend_kv.omni.arrivals import Received
from ascend_kv.omni.host_directory import HostDirectory
from ascend_kv.omni.inbox import Inbox
from ascend_kv.omni.outbox import Outbox
from ascend_kv.omni.problems import Problems

Metadata = dict[str, Any] | None
GetResult = tuple[Any, int] | None

_POLL_S = 0.001


@dataclass(slots=True)
class _EdgeStats:
    """The counters of one edge between two stages, which `health` reports."""

    puts: int = 0
    gets: int = 0
    errors: int = 0
    put_bytes: int = 0
    get_bytes: int = 0
    put_seconds: float = 0
    get_seconds: float = 0


class AscendKVConnector(OmniConnectorBase):  # type: ignore[misc]
    """Passes payloads between vllm-omni's stages.

    It sends and receives on any edge, whatever its role, and is thread-safe.
    """

    supports_raw_data = True
    _close: Closer | None = None  # the base class closes even a connector whose constructor failed

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.stage_id = config.get("stage_id", -1)
        self._settings = settings = stage_config.read(config)
        self._lock = threading.Lock()
        self._edges: dict[tuple[str, str], _EdgeStats] = defaultdict(_EdgeStats)
        self._problems = Problems()
        self._directory = HostDirectory(settings.secret_bytes)
        self._mailbox = Mailbox(
            settings, settings.arena_bytes, settings.expiry_s, size_setting="buffer_bytes"
        )
        self._outbox = Outbox(settings, self._mailbox, self._directory)
        self._inbox = Inbox(settings, self._mailbox, self._directory, self._problems)
        # Other releases read these keys, so they keep their names.
        self._metadata = {"shelf": self._directory.identity, "sender": str(self._mailbox.endpoint.address)}
        self._close = Closer(partial(_close_in_order, self._mailbox, self._outbox, self._inbox))

    def put(self, from_stage: str, to_stage: str, put_key: str, data: Any) -> tuple[bool, int, Metadata]:
        began = time.perf_counter()
        edge, name = self._locate(from_stage, to_stage, put_key)
        try:
            encoded = codec.encode(data, self.serialize_obj)
            self._outbox.put(name, encoded)
        except Exception as error:  # noqa: BLE001 (a payload may hold anything, and Omni expects no exception)
            self._problems.note(
                "put", f"the payload {put_key!r} was not sent to stage {to_stage}: {error}", logging.ERROR
            )
            with self._lock:
                edge.errors += 1
            return False, 0, None
        size = encoded.size
        with self._lock:
            edge.puts += 1
            edge.put_bytes += size
            edge.put_seconds += time.perf_counter() - began
        return True, size, dict(self._metadata)

    def get(self, from_stage: str, to_stage: str, get_key: str, metadata: Metadata = None) -> GetResult:
        edge, name = self._locate(from_stage, to_stage, get_key)

        def receive() -> Received | None:
            if sender := self._remote_sender(metadata):  # Omni does not poll when it has metadata
                return self._inbox.wait(name, sender, self._settings.max_lease_s)
            return self._inbox.poll(name)

        return self._receive(edge, get_key, receive)

    def get_with_deadline(
        self, from_stage: str, to_stage: str, get_key: str, metadata: Metadata = None, *, deadline: float
    ) -> GetResult:
        edge, name = self._locate(from_stage, to_stage, get_key)

        def receive() -> Received | None:
            sender = self._remote_sender(metadata)
            while (left := deadline - time.monotonic()) > 0 and not self._is_closed:
                if received := self._inbox.wait(name, sender, min(left, self._settings.timeout_s)):
                    return received
                time.sleep(_POLL_S)
            return None

        return self._receive(edge, get_key, receive)

    def cleanup(self, request_id: str) -> None:
        """Drops the payload with exactly this key, on each edge that this connector has used."""
        for from_stage, to_stage in list(self._edges):
            self._inbox.discard(self._locate(from_stage, to_stage, request_id)[1])
        self._outbox.reap()

    def health(self) -> dict[str, Any]:
        self._outbox.reap()
        with self._lock:
            edges = {f"{start}->{end}": asdict(edge) for (start, end), edge in self._edges.items()}
        problems, arrivals = self._problems.recent(), self._inbox.arrivals
        return {
            "status": "closed" if self._is_closed else "degraded" if problems else "healthy",
            "problems": problems,
            **{name: sum(edge[name] for edge in edges.values()) for name in ("puts", "gets", "errors")},
            "bytes_transferred": sum(edge["put_bytes"] + edge["get_bytes"] for edge in edges.values()),
            "waiting": len(self._mailbox),
            "expired": self._outbox.expired,
            "arrived": len(arrivals),
            "arrived_bytes": arrivals.bytes,
            "dropped": arrivals.dropped,
            "edges": edges,
        }

    def close(self) -> None:
        if self._close:
            self._close()

    @property
    def _is_closed(self) -> bool:
        return not self._close or self._close.was_called

    def _locate(self, from_stage: str, to_stage: str, key: str) -> tuple[_EdgeStats, str]:
        with self._lock:
            edge = self._edges[str(from_stage), str(to_stage)]
        return edge, self._directory.name_of(self._make_key(key, from_stage, to_stage))

    def _remote_sender(self, metadata: Metadata) -> Address | None:
        """Returns the sender's address if `metadata` says that it is on another host.

        Metadata that is meant for other connectors is ignored.
        """
        if (
            isinstance(metadata, dict)
            and metadata.get("shelf", self._directory.identity) != self._directory.identity
        ):
            return Address.parse(str(metadata.get("sender")))
        return None

    def _receive(self, edge: _EdgeStats, key: str, receive: Callable[[], Received | None]) -> GetResult:
        try:
            if self._is_closed or not (received := receive()):
                return None
            began = time.perf_counter()
            payload = codec.decode(received.data, received.msgpack_offset, self.deserialize_obj)
        except (KVError, OSError) as error:
            self._problems.note("get", f"the payload {key!r} was not received: {error}")
            with self._lock:
                edge.errors += 1
            return None
        size = received.data.numel()
        with self._lock:
            edge.gets += 1
            edge.get_bytes += size
            edge.get_seconds += received.seconds + time.perf_counter() - began
        return payload, size


def _close_in_order(*parts: Mailbox | Outbox | Inbox) -> None:
    for part in parts:
        part.close()
