"""The Serve application builder: `import_path: app.main:build`."""

from functools import partial
from typing import Any

import ray
from ray import serve

from app.config.server import ServerConfig
from app.config.vllm_arguments import parse_server_config
from app.ingress import DRAIN_SECONDS, Ingress
from app.plan.cluster_fit import resolve
from app.plan.scaling import scaling_options
from deployments.draft.supervisor import DraftSupervisor
from deployments.gpu_sharing import sets_gpu_fraction
from deployments.internals import ON_HEAD_NODE
from deployments.router.supervisor import RouterSupervisor
from deployments.target.supervisor import TargetSupervisor
from engine.errors import ConfigError
from engine.loader import hub

# Requests must queue only in the router, so Serve's own limit is set out of reach.
_UNLIMITED = 100_000
_LAST_WORDS_SECONDS = 8.0  # After draining, an ingress has this long to send its remaining errors.
# Serve would kill a replica that is merely slow, so its timeout is long. Outrider's watchdog ends a replica
# that makes no progress within seconds, and Serve's next check then fails at once.
_HEALTH_CHECKS: dict[str, Any] = {"health_check_period_s": 2, "health_check_timeout_s": 600}


def build(args: dict[str, Any]) -> serve.Application:
    try:
        return _build(parse_server_config(args))
    except ConfigError as error:
        # Serve retries a failing builder, four runs in all, but tries a failing deployment only once. That
        # deployment would replace a running application, so it reports the error only at the first start.
        in_serves_task = ray.is_initialized() and ray.get_runtime_context().get_task_id()
        if not in_serves_task or any(
            "Target" in app.deployments for app in serve.status().applications.values()
        ):
            raise
        failing = _deployment(InvalidConfig, max_constructor_retry_count=1)
        refusal: serve.Application = failing.bind(str(error))
        return refusal


class InvalidConfig:
    """A deployment that fails at once, to put a config error in Serve's status."""

    def __init__(self, message: str) -> None:
        raise ConfigError(message)


def _build(config: ServerConfig) -> serve.Application:
    plan = resolve(config)
    resolved = plan.resolved
    proposers = [
        options.model_dump(mode="json", exclude=None if sets_gpu_fraction(options) else {"gpu_fraction"})
        for options in plan.proposers
    ]

    # Ray passes a supervisor's environment on to the workers that it starts.
    model_loading_deployment = partial(_deployment, environment=hub.cache_environment(config.download_dir))
    target = model_loading_deployment(
        TargetSupervisor,
        name="Target",
        user_config={},
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
    ).bind(resolved)
    draft = model_loading_deployment(
        DraftSupervisor,
        name="Draft",
        user_config={"speculative_config": proposers},
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=1,
    ).bind(resolved)
    router = _deployment(
        RouterSupervisor,
        name="Router",
        user_config={},
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        **scaling_options(config),
    ).bind(resolved, target, draft)
    ingress = _deployment(
        serve.ingress()(Ingress),
        # In Python's allocator one live object pins a whole MiB, whereas glibc returns each free page.
        environment={"PYTHONMALLOC": "malloc"},
        num_replicas=config.api_server_count,
        graceful_shutdown_timeout_s=DRAIN_SECONDS + _LAST_WORDS_SECONDS,
    )
    application: serve.Application = ingress.bind(resolved, plan.chat_format, config, target, router)
    return application


def _deployment(role: Any, environment: dict[str, str] | None = None, **options: Any) -> Any:
    runtime = {"runtime_env": {"env_vars": environment}} if environment else {}
    return serve.deployment(
        role,
        max_ongoing_requests=_UNLIMITED,
        ray_actor_options={"num_cpus": 0, "resources": ON_HEAD_NODE, **runtime},
        logging_config={"enable_access_log": False},
        graceful_shutdown_wait_loop_s=0.5,
        **_HEALTH_CHECKS,
        **options,
    )
