"""The Serve application builder: `import_path: app.main:build`."""

from typing import Any

import ray
from pydantic import ValidationError
from ray import serve
from ray.serve.config import AutoscalingConfig

from app.config import ServerConfig
from app.ingress import Ingress
from app.resolve import resolve
from deployments.draft import DraftSupervisor
from deployments.internals import ON_HEAD_NODE
from deployments.router import RouterSupervisor
from deployments.sharing import chosen_fraction
from deployments.target import TargetSupervisor
from engine.errors import ConfigError
from engine.model import limits

# The router's queue is the only one: Serve must never hold a request back.
_UNLIMITED = 100_000
_DRAIN_SECONDS = 30.0


def build(args: dict[str, Any]) -> serve.Application:
    try:
        return _build(ServerConfig.parse(args))
    except ConfigError as error:
        # Serve runs a builder that raises four times. A deployment that raises is tried just once,
        # but would replace an application that is running, so it is only for the first start.
        in_serves_task = ray.is_initialized() and ray.get_runtime_context().get_task_id()
        if not in_serves_task or any(app.deployments for app in serve.status().applications.values()):
            raise
        refusal: serve.Application = _deployment(InvalidConfig, max_constructor_retry_count=1).bind(
            str(error)
        )
        return refusal


class InvalidConfig:
    def __init__(self, message: str) -> None:
        raise ConfigError(message)


def _build(config: ServerConfig) -> serve.Application:
    scale = _scale(config)
    blueprint, chat_format = resolve(config)
    proposers = [
        options.model_dump(mode="json", exclude=None if chosen_fraction(options) else {"gpu_fraction"})
        for options in config.speculative_config
    ]

    target = _deployment(
        TargetSupervisor,
        name="Target",
        user_config={},
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
    ).bind(blueprint)
    draft = _deployment(
        DraftSupervisor,
        name="Draft",
        user_config={"speculative_config": proposers},
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=1,
    ).bind(blueprint)
    router = _deployment(
        RouterSupervisor,
        name="Router",
        user_config={},
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        health_check_period_s=2,
        **scale,
    ).bind(blueprint, target, draft)
    ingress = _deployment(serve.ingress()(Ingress), graceful_shutdown_timeout_s=_DRAIN_SECONDS)
    application: serve.Application = ingress.bind(blueprint, chat_format, target, router)
    return application


def _scale(config: ServerConfig) -> dict[str, Any]:
    if config.autoscaling_config is None:
        return {"num_replicas": config.num_replicas}
    if unknown := config.autoscaling_config.keys() - AutoscalingConfig.model_fields.keys():
        raise ConfigError(f"Invalid config: unknown key {min(unknown)} in autoscaling_config")
    defaults = {
        "min_replicas": config.num_replicas,
        "target_ongoing_requests": max(1, (config.max_num_seqs or limits.CPU[0]) // 2),
    }
    try:
        scaling = AutoscalingConfig.model_validate(defaults | config.autoscaling_config)
    except ValidationError as error:
        raise ConfigError(f"Invalid config: autoscaling_config: {error.errors()[0]['msg']}") from None
    if scaling.min_replicas < 1:
        raise ConfigError("Invalid config: autoscaling_config.min_replicas must be at least 1")
    return {"autoscaling_config": scaling}


def _deployment(role: Any, **options: Any) -> Any:
    return serve.deployment(
        role,
        max_ongoing_requests=_UNLIMITED,
        ray_actor_options={"num_cpus": 0, "resources": ON_HEAD_NODE},
        logging_config={"enable_access_log": False},
        graceful_shutdown_wait_loop_s=0.5,
        **options,
    )
