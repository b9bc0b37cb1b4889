"""The Serve application builder: `import_path: app.main:build`."""

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from app.config import ServerConfig
from app.ingress import Ingress
from app.resolve import resolve
from deployments.balancer import Balancer
from deployments.draft import Draft
from deployments.router import Router
from deployments.target import Target

# The router's queue is the only one: Serve must never hold a request back.
_UNLIMITED = 100_000
_DRAIN_SECONDS = 30.0


def build(args: dict[str, Any]) -> serve.Application:
    config = ServerConfig.parse(args)
    blueprint, chat_format = resolve(config)
    proposers = [options.model_dump(mode="json") for options in config.speculative_config]
    scale: dict[str, Any] = {"num_replicas": config.num_replicas}
    if config.autoscaling_config is not None:
        defaults = {
            "min_replicas": config.num_replicas,
            "target_ongoing_requests": max(1, config.max_num_seqs // 2),
        }
        scale = {"autoscaling_config": defaults | config.autoscaling_config}

    target = _deployment(
        Target, user_config={}, max_constructor_retry_count=1, graceful_shutdown_timeout_s=_DRAIN_SECONDS
    ).bind(blueprint)
    draft = _deployment(
        Draft,
        user_config={"speculative_config": proposers},
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=1,
    ).bind(blueprint)
    router = _deployment(
        Router,
        user_config={},
        request_router_config=RequestRouterConfig(request_router_class=Balancer),  # type: ignore[arg-type]
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        health_check_period_s=2,
        **scale,
    ).bind(blueprint, target, draft)
    ingress = _deployment(serve.ingress()(Ingress), graceful_shutdown_timeout_s=_DRAIN_SECONDS)
    application: serve.Application = ingress.bind(blueprint, chat_format, router)
    return application


def _deployment(role: Any, **options: Any) -> Any:
    return serve.deployment(
        role,
        max_ongoing_requests=_UNLIMITED,
        ray_actor_options={"num_cpus": 0},
        logging_config={"enable_access_log": False},
        graceful_shutdown_wait_loop_s=0.5,
        **options,
    )
