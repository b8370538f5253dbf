"""How a lender is named: in its heartbeat, and by a router in `kv_transfer_params`."""

import hmac

from ascend_kv.base.net import Address
from ascend_kv.errors import ConfigError, TicketError

KEY = "lender"
MAX_NAMED = 512


def name_of(address: Address, secret: bytes) -> str:
    """With a secret the address is signed, so that no client can make an engine dial one of its choice."""
    signature = hmac.digest(secret, f"lender {address}".encode(), "sha256").hex()[:32]
    return f"{address}/{signature}" if secret else str(address)


def addresses_in(named: object, secret: bytes) -> list[Address]:
    """Reads one name, or a list with one for each data parallel rank of an API server."""
    names = named if isinstance(named, list) else [named]
    if len(names) > MAX_NAMED:
        raise TicketError(f"{len(names)} lenders are named, and the limit is {MAX_NAMED}")
    return list(dict.fromkeys(_address_in(name, secret) for name in names))


def _address_in(name: object, secret: bytes) -> Address:
    try:
        address = Address.parse(str(name).partition("/")[0])
    except ConfigError:
        raise TicketError("malformed lender: it is not host:port") from None
    if secret and not hmac.compare_digest(
        str(name).encode(errors="replace"), name_of(address, secret).encode()
    ):
        raise TicketError("forged lender: its name is not signed with our secret")
    return address
