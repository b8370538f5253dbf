"""Cuts a stream of server-sent events into whole events."""

import re

from ascend_kv.proxy.upstream import require_bounded

_NAME = re.compile(rb"event: ?(\S+)")
_LONGEST_ENDING = 4


class EventSplitter:
    """Half an event is of no use to the client, and an error event could not follow it."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Returns the events that `data` completes. It searches only the new bytes, so time stays linear."""
        if self.unfinished:
            new = self.unfinished[1 - _LONGEST_ENDING :] + data
            self.unfinished += data
            require_bounded(self.unfinished)
            if _ending_in(new) not in new:
                return []
            data = bytes(self.unfinished)
        ending = _ending_in(data)
        *events, rest = data.split(ending)
        self.unfinished = bytearray(rest)
        return [event + ending for event in events]


def name_of(event: bytes) -> bytes | None:
    return match[1] if (match := _NAME.match(event)) else None


def payload_of(event: bytes) -> bytes:
    return event.partition(b"data:")[2]


def with_payload(event: bytes, payload: bytes) -> bytes:
    """Replaces an event's data, unless that is unchanged."""
    head, _, given = event.partition(b"data:")
    return event if payload == given else b"%sdata: %s\n\n" % (head, payload)


def _ending_in(data: bytes | bytearray) -> bytes:
    return b"\r\n\r\n" if b"\r" in data and b"\r\n\r\n" in data else b"\n\n"
