"""Who may use the admin routes."""

import hmac


def token_of(secret: bytes) -> str:
    """Opens the admin routes as the secret itself does, but whoever overhears it can read no KV."""
    return hmac.digest(secret, b"admin", "sha256").hex()


def admits(authorization: str, secret: bytes) -> bool:
    scheme, _, given = authorization.encode(errors="surrogateescape").partition(b" ")
    matches = (hmac.compare_digest(given.strip(), key) for key in (secret, token_of(secret).encode()))
    return not secret or (scheme.lower() == b"bearer" and any(matches))
