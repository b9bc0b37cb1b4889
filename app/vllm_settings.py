"""What a config asks of the vLLM backend. It needs no installed vLLM."""

from app.config import ServerConfig
from deployments.blueprint import VllmSettings
from engine.vllm.arguments import check_arguments

_VLLM_DEPTH = 8  # vLLM sizes its buffers at start, so this is as deep as a chain can later be


def vllm_settings(config: ServerConfig) -> VllmSettings:
    check_arguments(config.engine_args)
    fixed = [d for options in config.speculative_config if (d := options.num_speculative_tokens) != "auto"]
    return VllmSettings(
        max([_VLLM_DEPTH, *fixed]), config.engine_args | {"trust_remote_code": config.trust_remote_code}
    )
