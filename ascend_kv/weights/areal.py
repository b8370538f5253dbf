"""The two routes by which AReaL drives Awex, as a vLLM endpoint plug-in over our weight engine."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest

from ascend_kv.errors import ConfigError
from ascend_kv.vllm_support import internals
from ascend_kv.vllm_support.weight_version import BACKEND, is_backend
from ascend_kv.weights import update
from ascend_kv.weights.update import WeightSource

log = logging.getLogger(__name__)

_UPDATE_TIMEOUT_S = 3600


class InitRequest(BaseModel):
    """The body of /areal_awex_init. Awex's fields for its collective group and debugging are ignored."""

    meta_server_addr: str
    engine_rank: int = 0


class UpdateRequest(BaseModel):
    """The body of /areal_awex_update."""

    step_id: int
    kwargs: dict[str, Any] | None = None  # ignored, so that no caller can choose what a worker runs or reads


class ArealRoutes:
    """The plug-in that serves AReaL's routes. It is also the EngineControl that its updates run on."""

    name = "ascend_kv_areal"
    required_tasks = ("generate",)

    def __init__(self) -> None:
        self._client: Any = None
        self._lock = asyncio.Lock()
        self._must_resume = False

    def attach_router(self, app: Any) -> None:
        app.post("/areal_awex_init")(self.init)
        app.post("/areal_awex_update")(self.update)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if not is_backend(engine_client.vllm_config):
            raise ConfigError(f"""{self.name} needs --weight-transfer-config '{{"backend": "{BACKEND}"}}'""")
        self._client = engine_client

    async def init(self, request: InitRequest) -> JSONResponse:
        return await self._answer(self._init(request))

    async def update(self, request: UpdateRequest) -> JSONResponse:
        return await self._answer(self._update(request))

    async def _answer(self, work: Awaitable[dict[str, Any]]) -> JSONResponse:
        try:
            async with self._lock:
                return JSONResponse({"success": True, **await asyncio.wait_for(work, _UPDATE_TIMEOUT_S)})
        except Exception as error:
            log.exception("a request from AReaL failed")
            return JSONResponse({"success": False, "message": str(error) or repr(error)}, status_code=500)

    async def _init(self, request: InitRequest) -> dict[str, Any]:
        await self.check({"publisher": request.meta_server_addr})
        workers = [
            {"engine_rank": request.engine_rank, **ranks} for ranks in await internals.ranks(self._client)
        ]
        return {
            "message": f"{len(workers)} workers will pull from {request.meta_server_addr}",
            "workers": workers,
        }

    async def _update(self, request: UpdateRequest) -> dict[str, Any]:
        """Updates the weights. If the trainer paused the engine, the trainer must also resume it."""
        mode = "keep" if await self._client.is_paused() and not self._must_resume else "wait"
        await update.update(self, {"version": str(request.step_id)}, mode)
        if self._must_resume:
            await self._client.resume_generation()
            self._must_resume = False
        return {"message": f"the weights are at step {request.step_id}"}

    # EngineControl

    async def check(self, source: WeightSource) -> None:
        await self._client.init_weight_transfer_engine(WeightTransferInitRequest(source))

    async def pause(self, mode: str) -> None:
        self._must_resume = mode == "wait"
        await self._client.pause_generation(mode=mode, clear_cache=False)

    async def end_leases(self) -> None:
        await self._client.reset_prefix_cache(reset_connector=True)

    async def flush(self) -> bool:
        await self._client.reset_encoder_cache()
        return bool(await self._client.reset_prefix_cache(reset_running_requests=True, reset_connector=True))

    async def load(self, source: WeightSource) -> None:
        await self._client.start_weight_update()
        await self._client.update_weights(WeightTransferUpdateRequest(source))
        await self._client.finish_weight_update(source["version"])
