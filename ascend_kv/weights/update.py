"""The steps that change a live engine's weights, however the engine is reached."""

import asyncio
from typing import Protocol

from ascend_kv.errors import KVError

PAUSE_MODES = "wait", "abort", "keep"
_LEASE_GRACE_S = 1.0

WeightSource = dict[str, str]
"""What `init_info` and `update_info` hold: a `version`, and a `publisher` or a `folder`."""


class EngineControl(Protocol):
    """The operations on a vLLM engine that an update needs."""

    async def check(self, source: WeightSource) -> None:
        """Has every worker check that the version exists, and abandon any unfinished update."""

    async def pause(self, mode: str) -> None: ...

    async def end_leases(self) -> None: ...

    async def flush(self) -> bool:
        """Empties the caches that depend on the weights, and returns whether vLLM succeeded."""

    async def load(self, source: WeightSource) -> None: ...


async def update(engine: EngineControl, source: WeightSource, pause_mode: str) -> None:
    """Checks, pauses, flushes and loads. The engine is left paused, unless the check failed."""
    await engine.check(source)
    await _pause(engine, pause_mode)
    await _flush(engine)  # so that an engine that cannot be flushed keeps its weights
    await engine.load(source)
    await _flush(engine)  # this one also makes the KV connector ask for the new version


async def _pause(engine: EngineControl, mode: str) -> None:
    """Pauses the engine, and ends its leases until that succeeds.

    vLLM's pause waits for leased blocks, and each prefill that finishes meanwhile leases more.
    """
    pausing = asyncio.ensure_future(engine.pause(mode))
    try:
        while not (await asyncio.wait([pausing], timeout=_LEASE_GRACE_S))[0]:
            await engine.end_leases()
        await pausing
    finally:
        pausing.cancel()


async def _flush(engine: EngineControl) -> None:
    if not await engine.flush():
        raise KVError(
            "the prefix cache was not emptied, because some request still holds blocks; "
            "push again with the pause mode abort"
        )
