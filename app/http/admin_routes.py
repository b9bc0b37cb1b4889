"""The routes that change a running server: its weights, its adapters, and whether it is paused or asleep."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import PlainTextResponse, Response

from app.config.server import ServerConfig
from app.http.cors import is_local_origin
from app.protocol import admin as bodies
from engine.errors import RequestError
from engine.serving_state import PauseMode, ServingState, SleepTag

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Admin:
    """What the routes need of a deployment."""

    config: ServerConfig
    call: Callable[..., Awaitable[Any]]  # It takes the arguments of `TargetSupervisor.admin`, and raises.
    dtype: str
    is_native: bool


def admin_router(admin: Admin, requires_key: bool) -> APIRouter:
    """Without `admin_routes`, every route answers 404, and says how to turn it on."""

    async def guard(request: Request) -> None:
        if not admin.config.admin_routes:
            raise RequestError("The admin routes are off. Set admin_routes, or VLLM_SERVER_DEV_MODE=1.", 404)
        # `allowed_origins` lets pages generate text. It does not let them change the server.
        if not requires_key and (origin := request.headers.get("origin")) and not is_local_origin(origin):
            raise RequestError("Without an API key, only pages on localhost may use the admin routes.", 403)

    router = APIRouter(dependencies=[Depends(guard)], include_in_schema=admin.config.admin_routes)
    for add_routes in (_add_pausing, _add_adapters, _add_updates, _add_information):
        add_routes(router, admin)
    return router


def _require(setting: object, name: str) -> None:
    if not setting:
        raise RequestError(f"This route needs a server that was started with {name}.")


def _add_pausing(router: APIRouter, admin: Admin) -> None:
    async def state() -> ServingState:
        found: ServingState = await admin.call("state")
        return found

    @router.post("/pause")
    async def pause(mode: PauseMode = "abort", clear_cache: bool = True) -> Json:
        await admin.call("pause", mode, clear_cache)
        return {"status": "paused"}

    @router.post("/resume")
    async def resume() -> Json:
        await admin.call("resume")
        return {"status": "resumed"}

    @router.get("/is_paused")
    async def is_paused() -> Json:
        return {"is_paused": bool((await state()).pause_mode)}

    @router.post("/sleep")
    async def sleep(level: Annotated[int, Query(ge=0, le=2)] = 1, mode: PauseMode = "abort") -> Json:
        _require(admin.config.enable_sleep_mode or not level, "enable_sleep_mode")
        await admin.call("sleep", level, mode)
        return {"status": "sleeping", "level": level}

    @router.post("/wake_up")
    async def wake_up(tags: Annotated[list[SleepTag] | None, Query()] = None) -> Json:
        await admin.call("wake_up", tags or [])
        return {"status": "sleeping" if (await state()).sleep_mode else "awake", "tags": tags}

    @router.get("/is_sleeping")
    async def is_sleeping() -> Json:
        return {"is_sleeping": bool((await state()).sleep_mode)}

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache(reset_running_requests: bool = False) -> Json:
        await admin.call("reset_prefix_cache", reset_running_requests)
        return {"success": True}

    @router.post("/reset_encoder_cache")
    @router.post("/reset_mm_cache")
    async def reset_media_cache() -> Response:
        """Trainers call these after an update. A server of text has nothing in either cache."""
        return Response()


def _add_adapters(router: APIRouter, admin: Admin) -> None:
    @router.post("/v1/load_lora_adapter")
    async def load_lora_adapter(asked: bodies.LoadAdapterBody) -> Response:
        _require(admin.config.serves_adapters, "enable_lora")
        if asked.lora_name in admin.config.model_names:
            raise RequestError(f"{asked.lora_name!r} is a name of the base model.", param="lora_name")
        await admin.call("load_adapter", asked.lora_name, asked.lora_path, asked.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{asked.lora_name}' added successfully.")

    @router.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(asked: bodies.UnloadAdapterBody) -> Response:
        await admin.call("unload_adapter", asked.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{asked.lora_name}' removed successfully.")


def _add_updates(router: APIRouter, admin: Admin) -> None:
    async def transfer(step: str, *arguments: Any) -> None:
        _require(admin.config.weight_transfer_config, "weight_transfer_config")
        await admin.call(f"transfer.{step}", *arguments)

    @router.post("/update_weights_from_disk")
    async def update_weights_from_disk(asked: bodies.UpdateFromDiskBody) -> Json:
        _require(admin.is_native, "the native backend, since vLLM's weights cannot be updated")
        await admin.call("update_from_disk", asked.model_path, asked.weight_version)
        return {"success": True, "message": "Every replica serves the new weights."}

    @router.post("/init_weight_transfer_engine")
    async def init_weight_transfer_engine(asked: bodies.InitTransferBody) -> Json:
        settings = admin.config.weight_transfer_config
        await transfer("init", asked.init_info.group(settings.backend) if settings else None)
        return {"message": "Weight transfer initialized"}

    @router.post("/start_weight_update")
    async def start_weight_update() -> Json:
        await transfer("start")
        return {"message": "Weight update started"}

    @router.post("/update_weights")
    async def update_weights(asked: bodies.UpdateWeightsBody) -> Json:
        await transfer("receive", asked.update_info.specs, asked.update_info.src)
        return {"message": "Weights updated"}

    @router.post("/finish_weight_update")
    async def finish_weight_update(asked: bodies.FinishUpdateBody | None = None) -> Json:
        await transfer("finish", asked.weight_version if asked else None)
        return {"message": "Weight update finished"}

    @router.post("/shutdown_weight_transfer_engine")
    async def shutdown_weight_transfer_engine() -> Json:
        await transfer("shut_down")
        return {"message": "Weight transfer shut down"}

    @router.post("/update_weight_version")
    async def update_weight_version(asked: bodies.WeightVersionBody) -> Json:
        await admin.call("set_weight_version", asked.new_version)
        return {"success": True, "new_version": asked.new_version}


def _add_information(router: APIRouter, admin: Admin) -> None:
    @router.get("/weight_info")
    async def weight_info() -> Json:
        return {"weight_version": (await admin.call("state")).weight_version}

    @router.get("/get_world_size")
    async def get_world_size(include_dp: bool = True) -> Json:
        ranks = await admin.call("world_size") if include_dp else admin.config.tensor_parallel_size
        return {"world_size": ranks}

    @router.get("/server_info")
    async def server_info() -> Json:
        """The few settings that trainers look for in vLLM's config."""
        config, transfer = admin.config, admin.config.weight_transfer_config
        model = config.model_dump(include={"model", "quantization", "logprobs_mode", "max_logprobs"})
        lora = config.model_dump(include={"max_loras", "max_lora_rank"})
        sizes = {
            "tensor_parallel_size": config.tensor_parallel_size,
            "data_parallel_size": config.num_replicas,
        }
        described = {
            "model_config": model | {"dtype": f"torch.{admin.dtype}", "return_sampling_mask": False},
            "parallel_config": sizes,
            "lora_config": lora | {"lora_dtype": f"torch.{admin.dtype}"} if config.serves_adapters else None,
            "weight_transfer_config": transfer and transfer.model_dump(),
        }
        return {"vllm_config": described}
