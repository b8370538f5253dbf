"""Asks a running proxy for its status."""

import json
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

from ascend_kv.discovery import access
from ascend_kv.errors import ConfigError, PeerError, ProtocolError

FORMAT_VERSION = 1
_TIMEOUT_S = 20


def fetch(url: str, secret: bytes) -> dict[str, Any]:
    status = _get(url, secret)
    if not isinstance(status, dict) or status.get("format_version") != FORMAT_VERSION:
        raise ProtocolError(
            f"{url} does not answer as an ascend-kv proxy with status format {FORMAT_VERSION}"
        )
    return status


def _get(url: str, secret: bytes) -> Any:
    request = urllib.request.Request(f"{url}/status")
    if secret:
        request.add_unredirected_header("Authorization", f"Bearer {access.admin_token(secret)}")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # http_proxy is for the internet
    try:
        with direct.open(request, timeout=_TIMEOUT_S) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        if error.code == 401:
            problem = "has another secret than ours" if secret else "needs its secret"
            raise ConfigError(f"the proxy at {url} {problem}; give it with --secret-file") from None
        raise PeerError(f"{url}/status answers {error.code}; is that an ascend-kv proxy?") from None
    except (OSError, HTTPException) as error:
        raise PeerError(f"cannot reach the proxy at {url}: {getattr(error, 'reason', error)}") from None
    except ValueError:
        return None
