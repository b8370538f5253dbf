"""Authorization for the proxy's admin routes."""

import hmac


def admin_token(secret: bytes) -> str:
    """Derives a bearer token for the admin routes. Unlike the secret, it gives no access to KV."""
    return hmac.digest(secret, b"admin", "sha256").hex()


def is_authorized(authorization: str, secret: bytes) -> bool:
    scheme, _, given = authorization.encode(errors="surrogateescape").partition(b" ")
    matches = (hmac.compare_digest(given.strip(), key) for key in (secret, admin_token(secret).encode()))
    return not secret or (scheme.lower() == b"bearer" and any(matches))
