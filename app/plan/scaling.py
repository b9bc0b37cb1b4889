"""Turns `num_replicas` and `autoscaling_config` into options of the Router's Serve deployment."""

from typing import Any

from pydantic import ValidationError

from app.config.server import ServerConfig
from engine.device import batch_limits
from engine.errors import ConfigError


def scaling_options(config: ServerConfig) -> dict[str, Any]:
    if config.autoscaling_config is None:
        return {"num_replicas": config.num_replicas}
    from ray.serve.config import AutoscalingConfig

    if unknown := config.autoscaling_config.keys() - AutoscalingConfig.model_fields.keys():
        raise ConfigError(f"Invalid config: unknown key {min(unknown)} in autoscaling_config")
    defaults = {
        "min_replicas": config.num_replicas,
        "target_ongoing_requests": max(1, (config.max_num_seqs or batch_limits.CPU[0]) // 2),
    }
    try:
        scaling = AutoscalingConfig.model_validate(defaults | config.autoscaling_config)
    except ValidationError as error:
        raise ConfigError(f"Invalid config: autoscaling_config: {error.errors()[0]['msg']}") from None
    if scaling.min_replicas < 1:
        raise ConfigError("Invalid config: autoscaling_config.min_replicas must be at least 1")
    return {"autoscaling_config": scaling}
