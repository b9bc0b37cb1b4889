"""Translates vLLM's server arguments into Outrider's config keys."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from app.config.server import ServerConfig
from app.config.vllm_argument_tables import (
    FORWARDED_TO_ENGINE,
    NO_OP_VALUES,
    ON_UNLESS_GIVEN,
    REFUSED,
    SWITCHES,
)
from engine.errors import ConfigError
from engine.loader import hub

_RENAMED = {"data_parallel_size": "num_replicas"}
_OPPOSITES = {"enforce_eager": "cuda_graphs", "disable_uvicorn_access_log": "access_log"}
_PROPOSER_KEYS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_VALUES = {
    "dtype": {"half": "float16", "float": "float32"},
    "generation_config": {"vllm": "none"},
}
_QUIET_LEVELS = ("warning", "error", "critical")  # uvicorn logs a request at the level info
_SIZES = (
    *("max_model_len", "max_num_batched_tokens", "kv_cache_tokens"),
    *("kv_cache_memory_bytes", "max_num_scheduled_tokens", "safetensors_prefetch_block_size"),
)
COMMAND_ONLY = frozenset({"address", "config", "dry_run", "help"})
KNOWN = frozenset(
    {*ServerConfig.model_fields, *_RENAMED, *_OPPOSITES, *_PROPOSER_KEYS, *FORWARDED_TO_ENGINE, *REFUSED}
)


class RefusedArgumentsError(ConfigError):
    """Each of the exception's `args` describes one problem, with config keys in backticks."""

    def __str__(self) -> str:
        return "Invalid config: " + re.sub(r"`(\w+)`", r"\1", "; ".join(self.args))

    def as_flags(self) -> str:
        lines = [re.sub(r"`(\w+)`", lambda key: flag_of(key[1]), problem) for problem in self.args]
        listed = "".join(f"\n  {line.replace('unknown key --', 'unknown flag --')}" for line in lines)
        return "Invalid config:" + (listed if len(lines) > 1 else " " + listed.lstrip())


def parse_server_config(values: Any) -> ServerConfig:
    """Accepts vLLM's argument names as well as ours, and reports all problems in one error."""
    if not isinstance(values, dict):
        return ServerConfig.parse(values)
    ours, problems = translate_with_problems(values)
    folder = ours.get("download_dir")
    try:
        with hub.download_to(folder if isinstance(folder, str) else None):  # Parsing reads drafts' configs.
            config = ServerConfig.parse(ours)
    except ConfigError as error:
        raise RefusedArgumentsError(*problems, str(error).removeprefix("Invalid config: ")) from None
    if problems:
        raise RefusedArgumentsError(*problems)
    return config


def translate(args: dict[str, Any]) -> dict[str, Any]:
    """Raises one ConfigError for all unsupported arguments. Outrider's own keys pass unchanged."""
    ours, problems = translate_with_problems(args)
    if problems:
        raise RefusedArgumentsError(*problems)
    return ours


def translate_with_problems(args: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the supported arguments as Outrider's keys, and a message for each unsupported argument."""
    given = dict(_normalized(key, value) for key, value in args.items())
    ours = {key: value for key, value in given.items() if key in ServerConfig.model_fields}
    problems = []
    for key, value in given.items():
        if key not in KNOWN:
            close = get_close_matches(key, (KNOWN | COMMAND_ONLY) - {key}, 1)
            problems.append(f"unknown key `{key}`" + (f" (did you mean `{close[0]}`?)" if close else ""))
        elif key not in ServerConfig.model_fields and value is not None:
            try:
                _add_argument(key, value, ours)
            except ValueError as error:
                problems.append(f"`{key}` cannot be honoured: {error}")
    if given.get("enable_expert_parallel") and given.get("data_parallel_size") not in (None, 1):
        problems.append(
            "`enable_expert_parallel` cannot be honoured with `data_parallel_size`: "
            "each replica holds all experts, so spread them with `tensor_parallel_size`"
        )
    if str(ours.get("max_model_len")).lower() in ("-1", "auto"):
        ours |= {"max_model_len": None, "fit_model_len": True}
    if isinstance(names := ours.get("served_model_name"), list | tuple) and names:
        ours["served_model_name"] = names[0]
        if names[1:]:
            ours["served_model_aliases"] = list(names[1:])
    return ours, problems


def overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Merges two sets of arguments. If both have a setting, under any of its names, `over` wins."""
    taken = set(map(_canonical_key, over))
    return {key: value for key, value in under.items() if _canonical_key(key) not in taken} | dict(over)


def is_switch(name: str) -> bool:
    field = ServerConfig.model_fields.get(name)
    return field.annotation is bool if field else name in SWITCHES


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def whole_number(value: Any) -> Any:
    """As in vLLM, 1k is 1,000 and 1K is 1,024. Anything else is returned as it is."""
    if not (isinstance(value, str) and re.fullmatch(r"\d{1,18}((\.\d+)?[kmgt]|[KMGT])", value)):
        return value
    unit = (1024 if value[-1].isupper() else 1000) ** ("kmgt".index(value[-1].lower()) + 1)
    return int(float(value[:-1]) * unit)


def _normalized(key: Any, value: Any) -> tuple[str, Any]:
    name = str(key).replace("-", "_")
    if name.startswith("no_") and is_switch(name[3:]) and isinstance(value, bool):
        return name[3:], not value
    if isinstance(value, str):
        value = whole_number(value) if name in _SIZES else _VALUES.get(name, {}).get(value, value)
    elif name == "dtype" and str(value).startswith("torch."):
        value = str(value).removeprefix("torch.")
    return name, value


def _canonical_key(key: str) -> str:
    name = _normalized(key, True)[0]
    return (_RENAMED | _OPPOSITES).get(name, name)


def _add_argument(key: str, value: Any, ours: dict[str, Any]) -> None:
    """Adds one vLLM argument to `ours`, or raises ValueError. The value may be secret, so is never quoted."""
    engine_args = ours.get("engine_args") or {}
    if key in _RENAMED:
        _set(ours, _RENAMED[key], value)
    elif key in _OPPOSITES:
        if not isinstance(value, bool):
            raise ValueError("it is true or false")
        _set(ours, _OPPOSITES[key], not value)
    elif key == "uvicorn_log_level" and value in _QUIET_LEVELS:
        _set(ours, "access_log", False)
    elif key in _PROPOSER_KEYS:
        if not isinstance(proposer := ours.get("speculative_config") or {}, dict):
            raise ValueError("`speculative_config` is not one proposer")
        ours["speculative_config"] = proposer | {_PROPOSER_KEYS[key]: value}
    elif key in REFUSED:
        if not _is_no_op(key, value):
            raise ValueError(REFUSED[key])
    elif not isinstance(engine_args, dict):
        raise ValueError("`engine_args` is not a mapping")
    elif key in engine_args or ours.get("backend") == "vllm" or not _is_no_op(key, value):
        if ours.get("backend") == "native":
            raise ValueError("only vLLM's engine has it, and `backend` is native")
        ours["engine_args"] = engine_args | {key: value}


def _set(ours: dict[str, Any], key: str, value: Any) -> None:
    if ours.setdefault(key, value) != value:
        raise ValueError(f"it contradicts `{key}`")


def _is_no_op(key: str, value: Any) -> bool:
    if key == "limit_mm_per_prompt":
        return isinstance(value, dict) and all(count in (0, {"count": 0}) for count in value.values())
    if key in NO_OP_VALUES:
        return value in NO_OP_VALUES[key]
    return value is False and key in SWITCHES - ON_UNLESS_GIVEN
