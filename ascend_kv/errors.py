"""Everything that ascend_kv raises. Each message names the cause."""


class KVError(Exception):
    """The base of all our errors."""


class ConfigError(KVError, ValueError):
    """A setting has a bad value, or asks for something that this machine lacks."""


class LayoutError(KVError, ValueError):
    """A tensor cannot be carried, or the two sides' tensors differ."""


class BlockError(KVError, ValueError):
    """A block list is out of range, repeats a destination, has the wrong length or leaves its lease."""


class TicketError(KVError, ValueError):
    """A ticket is malformed, forged, or bound to other content."""


class LeaseError(KVError):
    """The lease has ended or never existed, so bytes read under it must not be used."""


class GapError(LeaseError):
    """Tensors that were sent in order will not arrive. `lost` counts them, or is None if nobody can."""

    def __init__(self, message: str, lost: int | None = None) -> None:
        super().__init__(message)
        self.lost = lost


class DuplicateError(KVError):
    """A tensor is already waiting under this key."""


class PeerError(KVError, ConnectionError):
    """The peer cannot be reached, or went away."""


class ProtocolError(KVError):
    """The peer speaks another protocol, or another version of ours."""


class DeadlineError(KVError, TimeoutError):
    """A wait ran past its deadline."""


class CapacityError(KVError):
    """A buffer, queue or device limit was hit."""


class DeviceError(KVError):
    """The NPU or its transfer library failed."""


class ClosedError(KVError):
    """The node or pipe was closed."""
