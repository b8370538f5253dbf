"""Cluster ids, by which a key names its producer."""

import secrets
from ipaddress import IPv4Address, ip_address

from ascend_kv.base.net import Address
from ascend_kv.control.wire import Message

_TAG_SHIFT = 48
_PRODUCER_TAG = 0x4B56


class GetClusterId(Message):
    """Asks a producer for its cluster id."""

    kind = "Identify"


def producer_id(at: Address) -> int:
    """Returns a producer's cluster id.

    It encodes an IPv4 address and port, so that the id locates the producer. With IPv6 it is random.
    """
    ip = ip_address(at.host)
    if isinstance(ip, IPv4Address):
        return _PRODUCER_TAG << _TAG_SHIFT | int(ip) << 16 | at.port
    return secrets.randbits(62)


def consumer_id(at: Address) -> int:
    """Returns a new cluster id for a consumer.

    It differs at each start, because a producer refuses a second link from a crashed consumer's id.
    """
    address_bits = producer_id(at) % (1 << _TAG_SHIFT)
    return secrets.randbits(14) << _TAG_SHIFT | address_bits


def address_in(cluster_id: int) -> Address | None:
    """Returns the address that `producer_id` encoded, or None for any other id, such as 0 or a consumer's."""
    if cluster_id >> _TAG_SHIFT != _PRODUCER_TAG:
        return None
    return Address(str(IPv4Address(cluster_id >> 16 & 0xFFFFFFFF)), cluster_id & 0xFFFF)
