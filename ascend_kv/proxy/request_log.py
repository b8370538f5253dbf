"""What became of one request: for its log line, its Server-Timing header and the metrics."""

import logging
import time
from datetime import datetime, timezone

import msgspec
from aiohttp import web

from ascend_kv.proxy import metrics
from ascend_kv.proxy.headers import REQUEST_ID, Headers, RequestId
from ascend_kv.proxy.metrics import Stage

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
_FAILURES_SHOWN = 8


class RequestLog:
    """One request's ids, instances and times."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._path = request.path
        self.began_at = time.monotonic()
        self.id = RequestId(request.headers.get(REQUEST_ID, ""))
        self.status = CLIENT_LEFT  # until the response is complete. An error event's code counts
        self.model = metrics.UNKNOWN_MODEL
        self.failures: list[str] = []
        # Of the latest attempt:
        self.engine_id: str | None = None
        self.p: str | None = None
        self.d: str | None = None
        self._stages: dict[Stage, float] = {}

    def add_time(self, stage: Stage, seconds: float) -> None:
        self._stages[stage] = self._stages.get(stage, 0) + seconds

    @property
    def headers(self) -> Headers:
        """The proxy's own headers, with the stages that have ended so far."""
        timing = ", ".join(f"{stage};dur={seconds * 1e3:.1f}" for stage, seconds in self._stages.items())
        return [(REQUEST_ID, self.id.text), *[("Server-Timing", timing)] * bool(timing)]

    def write(self) -> None:
        """Logs one line of JSON, and counts the request."""
        metrics.count_request(self.model, self.status, self._stages)
        seconds = [("total", time.monotonic() - self.began_at), *self._stages.items()]
        line = {
            "time": datetime.now(timezone.utc),
            "id": self.id.text,
            "engine_id": self.engine_id,
            "path": self._path,
            "model": self.model,
            "status": self.status,
            "p": self.p,
            "d": self.d,
            **{f"{stage}_ms": round(value * 1e3, 1) for stage, value in seconds},
            "failures": self.failures[-_FAILURES_SHOWN:],
        }
        log.info("%s", msgspec.json.encode(line).decode())
