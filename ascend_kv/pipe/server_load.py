"""Asks a V0 engine whether it has requests, since its pipe sees none of them."""

import re
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

from ascend_kv.base.net import Address

_REQUESTS = re.compile(rb"^vllm:num_requests_(?:running|waiting|swapped)(?:\{.*\})? (\S+)$", re.MULTILINE)
_TIMEOUT_S = 3.0


def has_requests(server: Address) -> bool:
    """Reads vLLM's gauges. A server that has none, or does not answer, has no requests."""
    with suppress(OSError, HTTPException), closing(HTTPConnection(*server, timeout=_TIMEOUT_S)) as connection:
        connection.request("GET", "/metrics")
        return any(map(float, _REQUESTS.findall(connection.getresponse().read())))
    return False
